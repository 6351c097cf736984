"""Fenced snapshots in an object store."""
