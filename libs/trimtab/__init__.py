"""Trimtab keeps Kubernetes pods the right size and evenly spread."""
