"""The webhook that sizes and steers new pods and validates VPA objects."""
