"""The outage simulation schedules replacements with the sizes that admission would give them."""

import pytest

from tests.support.api_builders import ZONE, build_deployment, build_nodes
from tests.support.console_fixture import ConsoleFixture, build_recommendation, build_vpa
from trimtab.api.records import AdmissionAck
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings
from trimtab_cli.commands.plan import _simulate_selected_outage

RECOMMENDATION = build_recommendation(3000, vpa_name="web")
OBJECTS = [*build_nodes("a1 b1"), *build_deployment("a1 a1 b1")]


@pytest.mark.parametrize(("is_admission_live", "expected_count"), [(True, 1), (False, 0)])
async def test_console_sizes_replacements_while_admission_is_live(is_admission_live, expected_count):
    console = ConsoleFixture(*OBJECTS, build_vpa("Initial"), RECOMMENDATION)
    console.send_records(*[AdmissionAck("one")] * is_admission_live)
    async with console.create_client() as client:
        page = await (await client.get("/api/drill?zone=a")).json()
    assert page["zone"]["outcome"]["stay_pending"] == expected_count


def test_plan_sizes_replacements_from_vpa_status():
    view = ClusterView.from_objects([*OBJECTS, build_vpa("Initial", recommendations=RECOMMENDATION.containers)])
    (impact,) = _simulate_selected_outage(view, f"{ZONE}=a", "", (), Settings()).impacts
    assert len(impact.unschedulable_pods) == 1
