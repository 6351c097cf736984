"""Lists and watches the cluster, polls usage, and publishes both as records."""
