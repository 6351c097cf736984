"""Reads usage history from Prometheus, or from any server that implements its query API."""
