"""The Kubernetes API: object conversion, list and watch, writes and leader election."""
