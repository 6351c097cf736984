"""Usage statistics: algorithms that turn usage samples into estimates of requests, and their state."""
