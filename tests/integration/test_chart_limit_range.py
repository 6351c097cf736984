"""The chart's memory limit under a LimitRange, on the real API server."""

import pytest

from tests.harness import chart, objects
from tests.harness.waiting import wait_until


def test_memory_limit_respects_limit_range_max_and_overrides_default(cluster):
    cluster.api.create(objects.build_namespace(chart.NAMESPACE, labels=chart.RESTRICTED_LABELS))
    metadata = {"name": "defaults", "namespace": chart.NAMESPACE}
    limits = [{"type": "Container", "default": {"memory": "384Mi"}, "max": {"memory": "2Gi"}}]
    cluster.api.create({"apiVersion": "v1", "kind": "LimitRange", "metadata": metadata, "spec": {"limits": limits}})
    chart.install_chart(cluster)
    (pod,) = wait_until(lambda: cluster.api.list("Pod", chart.NAMESPACE))
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"memory": "2Gi"}
    with pytest.raises(AssertionError, match="above the maximum of a LimitRange"):
        chart.install_chart(cluster, clusterPods=300_000)
