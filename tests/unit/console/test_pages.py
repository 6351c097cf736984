import asyncio
import csv
import io

import pytest
from msgspec.structs import replace

from tests.support import api_builders
from tests.support.console_fixture import (
    ConsoleFixture,
    build_action,
    build_move,
    build_recommendation,
    build_spread_deployment,
    build_violation,
    build_vpa,
)
from trimtab.api.objects import Container, Resources, WorkloadId
from trimtab.api.records import DeadLetter
from trimtab.units import GIB, MIB

PAGE_PATHS = ("/", "/workloads", "/workloads/shop/Deployment/web", "/drill", "/drill?zone=a")
APP_CONTAINER = Container("app", Resources(1000))
MARKUP = '<script>alert("x")</script>'


@pytest.fixture
def console():
    """`web` is oversized, `cart` undersized, and `idle` has neither usage nor a recommendation."""
    cart = WorkloadId("shop", "Deployment", "cart")
    console = ConsoleFixture(
        *api_builders.build_nodes(),
        *build_spread_deployment(),
        *build_spread_deployment("a1 b1", "cart"),
        *build_spread_deployment("c1", "idle", "back"),
        build_vpa(),
    )
    console.send_records(build_recommendation(vpa_name="web"), build_recommendation(2500, GIB, cart))
    console.send_samples([100, 300], 200 * MIB)
    console.send_samples([2000], 900 * MIB, cart)
    return console


@pytest.fixture
async def client(console):
    async with console.create_client() as client:
        yield client


async def get_json(client, path):
    return await (await client.get(path)).json()


async def test_overview_sums_requested_used_and_recommended(console, client):
    console.send_records(
        build_violation(moves=(build_move(),)), build_action("refused"), DeadLetter("metrics", 0, 7, "not JSON")
    )
    page = await get_json(client, "/api/overview")
    assert page["totals"][0] == {
        "planned": 9000,
        "resource": "cpu",
        "allocatable": 24_000,
        "requested": 9000,
        "used": 6 * 200 + 2 * 2000,
        "advised": 6 * 250 + 2 * 2500 + 1000,
    }
    assert [(row["name"], row["saving_cpu_millicores"]) for row in page["savings"]] == [("web", 4500)]
    assert [row["name"] for row in page["at_risk"]] == ["cart"]
    assert (page["violation_count"], len(page["actions"]), page["dead_letters"], page["stale"]) == (1, 1, 1, None)


@pytest.mark.parametrize(
    ("spec_fields", "expected_savings_millicores"),
    [
        ({"containers": (Container("migrate", Resources(2000), role="init"), APP_CONTAINER)}, 0),
        ({"containers": (Container("migrate", Resources(600), role="init"), APP_CONTAINER)}, 400),
        ({"overhead": Resources(300)}, 750),
        ({"pod_requests": Resources(1500)}, 1250),
    ],
    ids=["larger-init-container", "smaller-init-container", "overhead", "pod-level-request"],
)
async def test_savings_follow_the_effective_pod_request(spec_fields, expected_savings_millicores):
    template = replace(api_builders.build_pod_spec(), **{"containers": (APP_CONTAINER,), **spec_fields})
    console = ConsoleFixture(*api_builders.build_nodes(), *api_builders.build_deployment("a1", template=template))
    console.send_records(build_recommendation(250))
    async with console.create_client() as client:
        (row,) = (await get_json(client, "/api/workloads"))["workloads"]
    assert row["saving_cpu_millicores"] == expected_savings_millicores


async def test_rows_refresh_between_requests(console, client):
    await get_json(client, "/api/workloads")
    console.send_records(
        api_builders.build_replica("web-9", "a1", template=api_builders.build_pod_spec(500)),
        build_recommendation(100, vpa_name="web"),
    )
    (row,) = (await get_json(client, "/api/workloads?q=web"))["workloads"]
    assert (row["pods"], row["requested_cpu_millicores"], row["advised_cpu_millicores"]) == (7, 6500, 700)


@pytest.mark.parametrize(
    ("query", "expected_names"),
    [
        ("", "idle cart web"),
        ("q=SHOP+deploy", "cart web"),
        ("q=shop/w", "web"),
        ("only=at-risk", "cart"),
        ("only=no-vpa&sort=name", "cart idle"),
        ("sort=-used_cpu_millicores", "cart web idle"),
        ("sort=used_cpu_millicores&page=99", "web cart idle"),
    ],
)
async def test_page_and_exports_filter_and_sort_identically(client, query, expected_names):
    for path in ("/api/workloads", "/workloads.json"):
        assert [
            row["name"] for row in (await get_json(client, f"{path}?{query}"))["workloads"]
        ] == expected_names.split()
    text = await (await client.get(f"/workloads.csv?{query}")).text()
    assert [row["name"] for row in csv.DictReader(io.StringIO(text))] == expected_names.split()


async def test_large_table_is_paginated_and_built_in_batches():
    console = ConsoleFixture(
        *api_builders.build_nodes(),
        *(kube_object for index in range(2020) for kube_object in build_spread_deployment("a1", f"app{index:04}")),
    )
    task, yield_count = asyncio.create_task(console.service.state.row_cache.list_rows(console.now_s)), 0
    while not task.done():
        yield_count += 1
        await asyncio.sleep(0)
    assert yield_count > 10
    async with console.create_client() as client:
        last_page = await get_json(client, "/api/workloads?page=41")
        exported = await get_json(client, "/workloads.json?page=41")
    assert (last_page["total"], last_page["pages"], len(last_page["workloads"]), len(exported["workloads"])) == (
        2020,
        41,
        20,
        2020,
    )
    assert last_page["workloads"][0]["name"] == "app2000"


async def test_outage_page_selects_worst_zone_and_refreshes(console, client):
    page = await get_json(client, "/api/drill")
    assert [(zone["name"], zone["outcome"]["lose_all"]) for zone in page["zones"]] == [("a", 0), ("b", 0), ("c", 1)]
    assert page["zone"]["name"] == "c"
    assert [impact["workload"][2] for impact in page["at_risk"]] == ["idle", "web"]
    assert "would stay Pending" in await (await client.get("/drill?zone=a")).text()
    console.send_records(*build_spread_deployment("a1", "solo"))
    assert (await get_json(client, "/api/drill?zone=a"))["zone"]["outcome"]["lose_all"] == 1


async def test_large_cluster_simulates_only_requested_zone(client, monkeypatch):
    monkeypatch.setattr("trimtab_console.reports.outage_simulation._SMALL_CLUSTER_PODS", 0)
    assert "Choose a zone" in await (await client.get("/drill")).text()
    page = await get_json(client, "/api/drill?zone=b")
    assert [zone["name"] for zone in page["zones"] if zone["outcome"]] == ["b"]


async def test_csv_escapes_formulas_but_not_negative_numbers(console, client):
    console.send_records(*build_spread_deployment("a1", "=1+1"))
    rows = {row["name"]: row for row in csv.DictReader(io.StringIO(await (await client.get("/workloads.csv")).text()))}
    assert "'=1+1" in rows
    assert rows["cart"]["saving_cpu_millicores"] == "-3000"


@pytest.mark.parametrize("path", [*PAGE_PATHS, f"/workloads?q={MARKUP}", "/workloads/shop/%3Cscript%3E"])
async def test_pages_escape_html(console, client, path):
    console.send_records(
        *build_spread_deployment("a1", MARKUP),
        build_action("refused", MARKUP, reason=MARKUP, code=MARKUP, detail=MARKUP),
    )
    console.send_records(api_builders.build_node("d1", labels={api_builders.ZONE: MARKUP}))
    response = await client.get(path)
    text = await response.text()
    assert "&lt;script&gt;" in text
    assert "<script" not in text
    assert response.headers["Content-Security-Policy"].startswith("default-src 'none'")


@pytest.mark.parametrize("path", PAGE_PATHS)
async def test_page_links_json_and_reports_stale_view(console, client, path):
    console.advance_clock(300, send_heartbeats=False)
    text = await (await client.get(path)).text()
    assert "The watcher has sent no heartbeat for 5m." in text
    json_url = text.partition('">This page as JSON')[0].rpartition('"')[2]
    assert await get_json(client, json_url)


@pytest.mark.parametrize(
    ("path", "expected_text"),
    [
        ("/", "No recommendations yet"),
        ("/workloads", "No workloads yet"),
        ("/drill", "No zones"),
        ("/workloads?q=x", "No work"),
    ],
)
async def test_empty_cluster_shows_empty_state(path, expected_text):
    async with ConsoleFixture().create_client() as client:
        assert expected_text in await (await client.get(path)).text()


@pytest.mark.parametrize(
    ("path", "status", "expected_text"),
    [
        ("/workloads?sort=colour", 400, "must be one of namespace"),
        ("/workloads?only=some", 400, "must be one of all"),
        ("/workloads?page=two", 400, "must be an integer"),
        ("/workloads/shop/web?span=1y", 400, "must be one of 1h"),
        ("/workloads/shop/wbe", 404, "did you mean shop/deployment/web?"),
        ("/workloads/shop", 404, "no page at this URL"),
        ("/drill?zone=z", 404, "node is in zone z"),
    ],
)
async def test_invalid_url_returns_error_message(client, path, status, expected_text):
    page, api_response = await client.get(path), await client.get("/api" + path)
    assert page.status == api_response.status == status
    assert expected_text in await page.text()
    assert expected_text in (await api_response.json())["error"]


@pytest.mark.parametrize(("host", "status"), [("localhost:1", 200), ("[::1]:1", 200), ("rebound.example:1", 403)])
async def test_loopback_server_accepts_only_local_hosts(client, host, status):
    assert (await client.get("/api/overview", headers={"Host": host})).status == status


async def test_console_rejects_post(client):
    assert (await client.post("/workloads")).status == 405
