"""The console's in-memory state."""
