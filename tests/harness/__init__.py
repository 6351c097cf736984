"""Real components on loopback, for tests, benchmarks and the live demo. Only the kubelet and metrics-server are fakes.

Example:
    with ControlPlane() as cluster:
        create_cases(cluster, CASES["a"])
        with TrimtabInstance(cluster, "--rebalance", "--settle=1s"):
            wait_until(lambda: CASES["a"].read_spread(cluster.api) == (2, 2, 2))
        assert len(cluster.audit.list_evictions()) == 2
"""
