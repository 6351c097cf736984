"""Whether a running pod may be disrupted now: the gate, its checks, the action history and verification."""
