"""What the console and `explain` say about surges."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import build_deployment, build_nodes
from tests.support.console_fixture import ConsoleFixture, build_action
from trimtab.api.objects import Pod
from trimtab.cluster.selectors import build_selector
from trimtab_cli.explain.terminal import print_report

LABELS = {"app": "web", "pod-template-hash": "1"}


def build_console(*actions, max_surge=1, pod_fields=None, **settings):
    deployment, replica_set, pod = build_deployment("a1", max_surge=max_surge)
    assert isinstance(pod, Pod)
    replica_set = replace(replica_set, selector=build_selector(labels=LABELS))
    pod = replace(pod, labels=LABELS, **(pod_fields or {}))
    return ConsoleFixture(*build_nodes(), deployment, replica_set, pod, *actions, **settings)


@pytest.mark.parametrize(
    ("actions", "options", "expected_code", "expected_text"),
    [
        ([], {}, "surge-off", "--surge would"),
        ([], {"surge": True}, "surge", "second copy"),
        ([], {"surge": True, "max_surge": 0}, "evict-first", "maxSurge above 0"),
        ([], {"pod_fields": {"is_released": True}}, "released", "trimtab restore --surges-only"),
        ([build_action("verified", surge_refusal="quota q is used up")], {"surge": True}, "surge", "quota q"),
        ([build_action("released", is_surge=True)], {"surge": True}, "surging", "Starting the replacement of web-0"),
        ([build_action("released", is_surge=True, awaits_node=True)], {"surge": True}, "surging", "a new node"),
    ],
)
def test_procedure_status_names_procedure_and_cause(actions, options, expected_code, expected_text):
    status = build_console(*actions, **options).get_workload_report().procedure
    assert status.code == expected_code
    assert expected_text in " ".join(status.details)


@pytest.mark.parametrize(
    ("phase", "fields", "expected_title"),
    [
        ("intent", {}, "About to start the replacement of web-0"),
        ("missed", {"code": "pending"}, "Rolled back the surge of web-0"),
        ("abandoned", {"code": "paused", "replacement": "web-1"}, "Rolled back the surge of web-0"),
        ("abandoned", {"code": "no-admission"}, "Cancelled the eviction of web-0"),
        ("verified", {}, "Evicted web-0"),
    ],
)
def test_timeline_reports_no_eviction_before_it_happens(phase, fields, expected_title):
    (event,) = build_console(build_action(phase, is_surge=True, **fields)).get_workload_report().timeline
    assert event.title == expected_title


async def test_page_and_terminal_show_procedure(capsys):
    console = build_console(surge=True, max_surge=0)
    async with console.create_client() as client:
        page = await (await client.get("/workloads/shop/web")).text()
    print_report(console.get_workload_report())
    assert all("No surge applies, since Deployment web" in text for text in (page, capsys.readouterr().out))
