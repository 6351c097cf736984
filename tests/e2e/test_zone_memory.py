"""A zone that loses its nodes while Trimtab is down is reported as missing after the restart."""

import json

import pytest

from tests.harness import objects
from tests.harness.product import TrimtabInstance, run_trimtab
from tests.harness.staging import add_nodes, create_bound_workload
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.extended


@pytest.mark.parametrize("mode", ["embedded", "kafka"])
def test_missing_zone_survives_restart(cluster, request, mode):
    add_nodes(cluster, *(objects.build_node(f"{zone}1", f"zone-{zone}") for zone in "abc"))
    cluster.api.create(objects.build_namespace("shop"))
    deployment = objects.build_deployment("web", "shop", replicas=9, constraints=[objects.build_spread_constraint()])
    create_bound_workload(cluster, deployment, ["a1"] * 5 + ["b1"] * 4)
    options = {"services": ("watcher", "topology", "console")}
    if mode == "kafka":
        options = {"kafka": request.getfixturevalue("kafka"), "services": ("watcher", "topology console")}

    def wait_for_metric(line):
        name = "topology console" if mode == "kafka" else None
        wait_until(lambda: line in (trimtab.fetch_path("/metrics", name) or ""), 60, description=line)

    with TrimtabInstance(cluster, "--kafka-session-timeout=6s", webhook=False, **options) as trimtab:
        wait_for_metric('trimtab_missing_zone_workloads{zone="zone-c"} 0')
        for process in trimtab.processes.values():
            process.stop()
        cluster.api.delete("Node", "c1")
        for process in trimtab.processes.values():
            process.start(wait=False)
        wait_for_metric('trimtab_missing_zone_workloads{zone="zone-c"} 1')
        spread = json.loads(run_trimtab("explain", "shop/web", f"--server={trimtab.url}", "-o", "json").stdout)[
            "spread"
        ]
        assert (spread["code"], "5/4/0 by zone" in spread["details"][0]) == ("missing-zone", True)

        add_nodes(cluster, objects.build_node("c2", "zone-c"))
        wait_for_metric('trimtab_missing_zone_workloads{zone="zone-c"} 0')
