"""Filters and scores, one module per kube-scheduler plugin."""
