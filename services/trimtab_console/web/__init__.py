"""HTTP routes, responses and charts."""
