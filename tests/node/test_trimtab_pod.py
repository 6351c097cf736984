"""The image from deploy/Dockerfile, run as a pod from the Helm chart under the `restricted` profile."""

import pytest

from tests.harness import objects
from tests.harness.api import is_ready
from tests.harness.chart import NAMESPACE, RESTRICTED_LABELS, install_chart
from tests.harness.processes import reserve_port
from tests.harness.programs import ensure_program
from tests.node.guest import NODE_NAME
from tests.node.images import TRIMTAB_IMAGE
from tests.node.workloads import (
    EXTERNAL_RECOMMENDER,
    build_deployment,
    build_vpa,
    get_container_status,
    get_pod,
    run_in_container,
    set_external_target,
    wait_until,
)
from tests.support.kubelet_scenarios import build_container


def build_local_volume():
    node_term = {"matchExpressions": [{"key": objects.HOSTNAME, "operator": "In", "values": [NODE_NAME]}]}
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "2Gi"},
        "local": {"path": "/opt"},  # An empty directory of the guest, owned by root.
        "nodeAffinity": {"required": {"nodeSelectorTerms": [node_term]}},
    }
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "state"}, "spec": spec}


def forward_webhook_service(cluster, port):
    """Route the webhook's Service through `kubectl port-forward`, since there is no kube-proxy."""
    kubeconfig = cluster.write_kubeconfig(cluster.tokens["harness"], namespace=NAMESPACE)
    command = [ensure_program("kubectl"), f"--kubeconfig={kubeconfig}", "--cache-dir=cache", "port-forward"]
    process = cluster.add_process("port-forward", [*command, "--address=127.0.0.1", "deployment/trimtab", port]).start()
    wait_until(lambda: "Forwarding from" in process.log)
    loopback_spec = {"type": "ExternalName", "externalName": "localhost", "clusterIP": None, "clusterIPs": None}
    cluster.api.patch("Service", "trimtab-webhook", NAMESPACE, {"spec": loopback_spec})


@pytest.fixture(scope="module")
def trimtab_pod(cluster):
    # The test control plane does not run the controller that publishes this ConfigMap.
    metadata, data = {"name": "kube-root-ca.crt", "namespace": NAMESPACE}, {"ca.crt": cluster.ca_file.read_text()}
    cluster.api.create(
        objects.build_namespace(NAMESPACE, labels=RESTRICTED_LABELS),
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data},
        build_local_volume(),
    )
    repository, tag = TRIMTAB_IMAGE.split(":")
    webhook = {"port": reserve_port(), "timeoutSeconds": 10}
    # With the default CPU request, other starting containers can delay the emulated process beyond its probe timeouts.
    pod = {"resources": {"requests": {"cpu": "700m"}}}
    install_chart(cluster, image={"repository": repository, "tag": tag}, webhook=webhook, pod=pod)
    wait_until(lambda: is_ready(get_pod(cluster, NAMESPACE)))
    forward_webhook_service(cluster, webhook["port"])
    return get_pod(cluster, NAMESPACE)


def test_process_is_unprivileged_and_can_write_only_to_its_volumes(cluster, trimtab_pod):
    script = "cat /proc/1/status; for path in / /tmp /var/lib/trimtab; do findmnt -nT $path -o TARGET,VFS-OPTIONS; done"
    output = run_in_container(cluster, trimtab_pod, script, "trimtab")
    fields = {words[0]: words[1] for words in map(str.split, output.splitlines()) if len(words) > 1}
    assert (fields["Uid:"], fields["NoNewPrivs:"], fields["Seccomp:"]) == ("65532", "1", "2")
    assert int(fields["CapEff:"], 16) == 0
    assert [fields[path][:2] for path in ("/", "/tmp", "/var/lib/trimtab")] == ["ro", "rw", "rw"]


def test_pod_evicts_and_admits_with_its_service_account(cluster, trimtab_pod):
    def get_actuated_cpu():
        return get_container_status(get_pod(cluster, "shop")).get("resources", {}).get("requests", {}).get("cpu")

    cluster.api.create(
        objects.build_namespace("shop"),
        build_deployment("shop", build_container()),
        build_vpa("shop", "Recreate", "cpu", **EXTERNAL_RECOMMENDER),
    )
    wait_until(lambda: get_actuated_cpu() == "10m")
    set_external_target(cluster, "shop", cpu="100m")
    wait_until(lambda: get_actuated_cpu() == "100m")
    user = f"system:serviceaccount:{NAMESPACE}:trimtab"
    assert [call.user for call in cluster.audit.list_evictions(namespace="shop")] == [user]
    assert cluster.audit.list_calls(user=user, status=403) == []


def test_state_is_saved_and_no_probe_restarts_the_container(cluster, trimtab_pod):
    wait_until(lambda: run_in_container(cluster, trimtab_pod, "find /var/lib/trimtab -type f", "trimtab"))
    wait_until(lambda: is_ready(get_pod(cluster, NAMESPACE)))
    assert get_container_status(get_pod(cluster, NAMESPACE), "trimtab")["restartCount"] == 0
