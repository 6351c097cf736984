"""Each test file gets its own control plane and guest, so that files can run in parallel."""

import os

import pytest

from tests.harness.control_plane import ControlPlane
from tests.node.guest import Guest
from tests.node.image_disk import IMAGE_DISK_VARIABLE
from tests.node.summary_metrics import SummaryMetricsApi


@pytest.fixture(scope="module")
def cluster():
    """A control plane whose only node is the guest, and whose `metrics` come from that node's kubelet."""
    if IMAGE_DISK_VARIABLE not in os.environ:
        pytest.skip("run these tests with `make test-node`")
    with ControlPlane() as cluster:
        cluster.kubelet.stop()
        with (
            Guest(cluster, os.environ[IMAGE_DISK_VARIABLE]) as guest,
            SummaryMetricsApi(cluster.api, cluster.certificate, guest.kubelet_port) as cluster.metrics,
        ):
            cluster.metrics.install()
            yield cluster
