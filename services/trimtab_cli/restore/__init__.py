"""`trimtab restore`: pause a scope, resize its pods in place, and evict the rest on request."""
