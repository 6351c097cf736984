"""Sizing and rebalancing by processes that have only the flags, mounts and permissions from the Helm chart."""

import re

import pytest

from tests.harness import objects
from tests.harness.api import HarnessApiError
from tests.harness.cases import CASES
from tests.harness.chart import NAMESPACE, RESTRICTED_LABELS, ROOT, ChartPods, install_chart
from tests.harness.kafka import KafkaBroker, write_keystore
from tests.harness.processes import fetch_url, reserve_port
from tests.harness.product import SERVICES
from tests.harness.staging import create_cases, wait_for_ready_pods
from tests.harness.waiting import wait_until
from tests.support.cluster_operations import get_requests, get_vpa_status

SETTINGS = {"settle": "1s", "metrics-interval": "1s"}
SCRAM_MODULE = "org.apache.kafka.common.security.scram.ScramLoginModule"
STEERING_CASE = CASES["e-330"]


def build_password(service):
    return f"{service}-s3cr3t"


def parse_documented_acls():
    """Yield `(user, operation, resource type, resource name)` for the ACL table in docs/deploying.md."""
    text = (ROOT / "docs/deploying.md").read_text()
    rows = text.partition("| User | Read | Write | Read groups |\n")[2].partition("\n\n")[0].splitlines()[1:]
    for row in rows:
        user, *cells = (cell.strip() for cell in row.split("|")[1:-1])
        for permission, cell in zip([("Read", "topic"), ("Write", "topic"), ("Read", "group")], cells, strict=True):
            for service in SERVICES if user == "all" else [user]:
                yield from ((service, *permission, f"trimtab.{name}") for name in re.findall("`(.+?)`", cell))
    for operation in ("Describe", "DescribeConfigs", "Create"):
        yield from ((service, operation, "topic", "trimtab.*") for service in SERVICES)


@pytest.fixture
def secured_kafka(cluster):
    """A broker that requires SCRAM over TLS, with one user per service."""
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": cluster.directory / "broker.pem",
        "sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.secure.scram-sha-512.sasl.jaas.config": f"{SCRAM_MODULE} required;",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }
    write_keystore(cluster.certificate, properties["ssl.keystore.location"])
    users = {service: build_password(service) for service in SERVICES}
    with KafkaBroker(properties, listeners={"SECURE": "SASL_SSL"}, scram_users=users) as broker:
        broker.create_acls(parse_documented_acls())
        yield broker


def run_sizing_and_rebalancing(cluster):
    """Run the installed chart until one workload is resized and another is rebalanced. Return the logs."""
    create_cases(cluster, STEERING_CASE)
    cluster.api.create(
        objects.build_namespace("shop"), objects.build_deployment("api", "shop", replicas=2, cpu="10m", memory="32Mi")
    )
    wait_for_ready_pods(cluster, "shop", "api", 2)
    cluster.metrics.set_usage("shop", "api", cpu="300m", memory="100Mi")
    cluster.metrics.install()

    def list_cpu_requests():
        return [get_requests(pod)["cpu"] for pod in cluster.api.list_active_pods("shop")]

    with ChartPods(cluster) as pods:
        cluster.api.create(objects.build_vpa("api", "shop"))
        wait_until(lambda: STEERING_CASE.read_spread(cluster.api) == (2, 2, 2))
        wait_until(lambda: [int(cpu.removesuffix("m")) >= 300 for cpu in list_cpu_requests()] == [True, True])
        wait_until(lambda: get_vpa_status(cluster, "shop", "api").get("recommendation"))
        wait_until(lambda: any(event["reason"] == "Evicted" for event in cluster.api.list("Event", "shop")))
        # The chart's own pods are scheduled while the nodes are being created, so they may be skewed too.
        assert sum(call.namespace != NAMESPACE for call in cluster.audit.list_evictions()) == 4
        assert cluster.audit.list_calls(status=403) == []
        for name, url in pods.urls.items():
            wait_until(
                lambda url=url: "trimtab_ready 1" in (fetch_url(f"{url}/metrics") or ""), description=f"{name} is ready"
            )
        return "".join(process.log for process in pods.processes.values())


def test_embedded_pod_sizes_and_rebalances(cluster):
    values = {"settings": SETTINGS, "webhook": {"port": reserve_port()}}
    install_chart(cluster, policy=objects.build_descheduler_policy(), **values)
    logs = run_sizing_and_rebalancing(cluster)
    assert {call.user for call in cluster.audit.list_writes()} == {f"system:serviceaccount:{NAMESPACE}:trimtab"}
    assert all(line.startswith('{"') for line in logs.splitlines())

    # The certificate and CA bundle written by admission neither block an upgrade nor are lost in it.
    install_chart(cluster, **values)
    assert cluster.api.get("Secret", "trimtab-webhook", NAMESPACE)["data"]["tls.key"]
    assert cluster.api.get("MutatingWebhookConfiguration", "trimtab")["webhooks"][0]["clientConfig"]["caBundle"]
    cluster.run_program("helm", "uninstall", "trimtab", f"--namespace={NAMESPACE}")
    assert cluster.api.list("MutatingWebhookConfiguration") == []
    assert cluster.api.list("Secret", NAMESPACE) == cluster.api.list("Lease", NAMESPACE) == []


@pytest.mark.extended
def test_services_run_with_own_tokens_and_acls(cluster, secured_kafka, s3):
    cluster.api.create(
        objects.build_namespace(NAMESPACE, labels=RESTRICTED_LABELS),
        objects.build_secret("ca", NAMESPACE, {"ca.crt": cluster.ca_file.read_text()}),
        objects.build_secret("store", NAMESPACE, s3.env),
        *(
            objects.build_secret(name, NAMESPACE, {"username": name, "password": build_password(name)})
            for name in SERVICES
        ),
    )
    install_chart(
        cluster,
        rebalance=True,
        settings=SETTINGS | {"partitions": 2, "snapshot-interval": "1s"},
        webhook={"port": reserve_port()},
        kafka={"brokers": secured_kafka.addresses["SECURE"], "caSecret": "ca", "saslMechanism": "SCRAM-SHA-512"},
        store={"url": s3.url, "secret": "store"},
        services={name: {"kafka": {"saslSecret": name}} for name in SERVICES},
    )
    logs = run_sizing_and_rebalancing(cluster)

    assert {call.user for call in cluster.audit.list_evictions()} == {
        f"system:serviceaccount:{NAMESPACE}:trimtab-evictor"
    }
    denials = re.findall(r"is Denied operation = (\w+) .* resource = (\w+):", secured_kafka.broker.log)
    assert len(denials) == secured_kafka.broker.log.count("is Denied")
    assert set(denials) <= {("DESCRIBE_CONFIGS", "Cluster")}  # The docs list this right as optional.
    assert "s3cr3t" not in logs
    assert s3.env["AWS_SECRET_ACCESS_KEY"] not in logs
    assert s3.store.list().collect()

    victim = cluster.api.list_active_pods("shop")[0]["metadata"]["name"]
    for service in SERVICES:
        api = cluster.create_client(cluster.create_token(f"trimtab-{service}", NAMESPACE))
        with pytest.raises(HarnessApiError, match="cannot delete"):
            api.delete("Pod", victim, "shop")
        if service != "evictor":
            with pytest.raises(HarnessApiError, match="cannot create"):
                api.evict_pod(victim, "shop")


def test_job_rebalances_and_exits(cluster):
    create_cases(cluster, CASES["b"])
    install_chart(cluster, kind="Job", rebalance=True, settings={"settle": "1s"})
    with ChartPods(cluster, "Job", wait=False) as pods:
        (job,) = pods.processes.values()
        assert job.wait(180) == 0
        assert CASES["b"].read_spread(cluster.api) == (2, 2, 2)
        assert len(cluster.audit.list_evictions()) == 2
        assert cluster.audit.list_calls(status=403) == []
