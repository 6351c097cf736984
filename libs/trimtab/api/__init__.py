"""The stored forms of Kubernetes objects, the records that services exchange, and the topics that carry them."""
