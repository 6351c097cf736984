"""Search, filters, paging of the outage page, and the commands that a status suggests."""

import csv

import pytest
from msgspec.structs import replace

from tests.support import api_builders
from tests.support.console_fixture import ConsoleFixture, build_recommendation, build_spread_deployment, build_vpa
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import Workload
from trimtab.api.records import ObjectDeleted


@pytest.fixture
def console():
    return ConsoleFixture(
        *api_builders.build_nodes(),
        *build_spread_deployment(),
        *build_spread_deployment(app="cart", namespace="shop-staging"),
        Workload(workload_kind="Deployment", name="idle", namespace="shop", uid="idle", replicas=0),
        ObjectDeleted("Pod", "shop", "web-5"),
        build_recommendation(can_scale_down=False),
    )


@pytest.mark.parametrize(
    ("query", "expected_names"),
    [
        ("q=web-0", ["web"]),
        ("q=pod/web-5", ["web"]),
        ("q=shop-staging/cart-1", ["cart"]),
        ("q=art-2", ["cart"]),
        ("q=web-0&namespace=shop-staging", []),
        ("q=idle", ["idle"]),
        ("only=no-pods", ["idle"]),
        ("namespace=shop", ["web"]),
    ],
)
async def test_list_and_exports_select_same_workloads(console, query, expected_names):
    async with console.create_client() as client:
        for path in ("/api/workloads", "/workloads.json"):
            document = await (await client.get(f"{path}?{query}")).json()
            assert ([row["name"] for row in document["workloads"]], document["stale"]) == (expected_names, None)
        lines = (await (await client.get(f"/workloads.csv?{query}")).text()).splitlines()
        assert [row["name"] for row in csv.DictReader(lines)] == expected_names
        assert ("early estimate" in await (await client.get(f"/workloads?{query}")).text()) == ("web" in expected_names)


async def test_every_json_page_reports_stale_view(console):
    console.advance_clock(60, send_heartbeats=False)
    async with console.create_client() as client:
        for path in ("/api/overview", "/api/workloads", "/api/workloads/shop/web", "/api/drill", "/workloads.json"):
            assert "no heartbeat" in (await (await client.get(path)).json())["stale"]


def test_deleted_pod_and_empty_workload_have_reports(console):
    assert console.get_workload_report("web-5").name == "web"
    assert console.get_workload_report("idle").size.code == "no-pods"


async def test_outage_page_lists_largest_loss_first_and_has_every_row():
    small_workloads = [item for index in range(51) for item in api_builders.build_deployment("a1", app=f"app{index}")]
    nodes = [
        replace(node, allocatable={"cpu": 10**6, "memory": 2**50, "pods": 500}) for node in api_builders.build_nodes()
    ]
    console = ConsoleFixture(*nodes, *small_workloads, *api_builders.build_deployment("a1 a2 a2", app="zebra"))
    async with console.create_client() as client:
        pages = [await (await client.get(f"/drill?zone=a&page={number}")).text() for number in (1, 2)]
        assert len((await (await client.get("/api/drill?zone=a")).json())["at_risk"]) == 52
    assert [page.count(">unavailable<") for page in pages] == [50, 2]
    assert pages[0].index("zebra") < pages[0].index("app0")
    assert 'href="/drill?zone=a&amp;page=2"' in pages[0]


@pytest.mark.parametrize(
    ("bodies", "expected_command"),
    [
        ([], "kubectl label deployment web -n shop trimtab.io/update-mode=InPlaceOrRecreate --overwrite"),
        (
            [build_vpa("Off")],
            "kubectl patch vpa web -n shop --type=merge -p "
            """'{"spec":{"updatePolicy":{"updateMode":"InPlaceOrRecreate"}}}'""",
        ),
        (
            [build_vpa(), Namespace(name="trimtab", annotations={"trimtab.io/paused": "true"})],
            "kubectl annotate namespace trimtab trimtab.io/paused-",
        ),
        ([build_vpa()], ""),
    ],
)
def test_size_status_suggests_command(console, bodies, expected_command):
    console.send_records(*bodies, build_recommendation(vpa_name="web"))
    assert console.get_workload_report().size.command == expected_command
