"""Composes the services into a process: for `run`, `record` and `replay`."""
