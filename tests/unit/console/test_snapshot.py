"""What the embedded console keeps across a restart."""

from tests.support import api_builders
from tests.support.console_fixture import ConsoleFixture, build_recommendation, build_spread_deployment, build_violation
from trimtab.api.records import ObjectDeleted, OomKill
from trimtab.units import HOUR_S, MIB


def test_restart_keeps_charts_timeline_and_risks():
    bodies = [*api_builders.build_nodes(), *build_spread_deployment(), build_recommendation(), build_violation()]
    bodies.append(ObjectDeleted("Pod", "shop", "web-5"))
    console = ConsoleFixture(*bodies)
    for hour in range(48):
        console.advance_clock(HOUR_S)
        console.send_samples([100 + hour], 200 * MIB)
    console.send_records(OomKill(api_builders.WEB, "web-0", "app", console.now_s))
    expected = console.get_workload_report()

    restarted = ConsoleFixture()
    restarted.service.restore_snapshot(console.service.create_snapshot(), lambda _: True)
    restarted.advance_clock(48 * HOUR_S, send_heartbeats=False)  # The view is still empty.
    restarted.send_records(*bodies)
    restarted.advance_clock(0)
    report = restarted.get_workload_report()
    assert (report.containers, report.timeline, report.risks) == (
        expected.containers,
        expected.timeline,
        expected.risks,
    )
    assert [event.kind for event in report.timeline] == ["violation", "oom"]


def test_large_state_is_saved_less_often_but_always_at_shutdown():
    console = ConsoleFixture()
    for index in range(2000):
        console.send_samples([100], MIB, api_builders.WEB._replace(name=str(index)))
    console.service.state.usage.flush_samples()
    console.advance_clock(60)
    assert console.service.create_snapshot() is None
    console.service.begin_shutdown()
    assert console.service.create_snapshot()


def test_unreadable_snapshot_does_not_prevent_start():
    console = ConsoleFixture(*build_spread_deployment())
    console.service.restore_snapshot(b"\x81\xa5usage\x01", lambda _: True)
    assert console.get_workload_report().timeline == []
