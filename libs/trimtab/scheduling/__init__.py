"""A vectorized model of kube-scheduler."""
