"""The strategies that move pods by the utilization of nodes. They plan for the whole cluster at once."""
