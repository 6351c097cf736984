"""The indexed view of a cluster that is built from records, and the Kubernetes semantics that apply to it."""
