"""Writes VPA status and Kubernetes Events."""
