"""Decides which pods to evict so that their replacements are scheduled on better nodes."""
