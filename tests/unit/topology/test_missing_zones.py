"""From the watcher's memory of each zone to the violation, its console report and its metric."""

import pytest
from msgspec.structs import replace
from prometheus_client import REGISTRY

from tests.support.api_builders import ZONE, apply_heartbeats, build_node, build_nodes, build_record
from tests.support.console_fixture import ConsoleFixture
from tests.support.spread_planning import HARD_SPREAD_SPEC, build_spread_spec, build_web_deployment
from trimtab.api.cluster_scoped import ZoneHistory
from trimtab.api.codec import decode_record, encode_record
from trimtab.api.objects import NodeAffinityTerm, SelectorRequirement, Taint, Toleration
from trimtab.api.records import ObjectDeleted, Violation
from trimtab.cluster.compacted_table import CompactedTable
from trimtab.cluster.selectors import build_selector
from trimtab.cluster.view import ClusterView
from trimtab.cluster.zone_history import MAX_NODE_TYPES
from trimtab.settings import Settings
from trimtab.stream.metrics import ClusterMetricsCollector
from trimtab.stream.processor import ProcessorContext
from trimtab.units import DAY_S, HOUR_S
from trimtab_topology.service import Topology
from trimtab_watcher.service import Watcher

FIVE_FOUR_ZERO = "a1 a1 a1 a1 a1 b1 b1 b1 b1"
GPU_TAINT = Taint("gpu", "", "NoSchedule")


class ZoneFixture:
    """A watcher and a topology service that share a view. `histories` are the records that survive a restart."""

    def __init__(self, *objects, histories=(), now_s=0.0):
        self.view, self.now_s, self.histories = ClusterView(), now_s, []
        context = ProcessorContext(self.view, Settings(), get_time_s=lambda: self.now_s)
        self._processors = [Watcher(context, kube=None), Topology(context)]
        self._violations = CompactedTable(Violation)
        self.publish_bodies(*histories, *objects)
        self.advance_clock()

    @property
    def violations(self):
        return [violation for violations in self._violations.by_workload.values() for violation in violations]

    def publish_bodies(self, *bodies):
        for body in bodies:
            record = decode_record(encode_record(build_record(body, self.now_s)))
            self.histories += [record.body] if isinstance(body, ZoneHistory) else []
            self._violations.on_record(record)
            for change in self.view.apply_record(record):
                for processor in self._processors:
                    processor.on_change(change)
        return self

    def delete_nodes(self, *names):
        return self.publish_bodies(*(ObjectDeleted("Node", "", name) for name in names)).advance_clock()

    def advance_clock(self, duration_s=1.0):
        self.now_s += duration_s
        apply_heartbeats(self.view, self.now_s)
        for processor in self._processors:
            self.publish_bodies(*processor.compute_decisions(self.now_s))
        return self


def build_fixture_without_zone_c(node_names=FIVE_FOUR_ZERO, template=HARD_SPREAD_SPEC, **node_fields):
    objects = *build_nodes("a1 b1"), build_node("c1", **node_fields), *build_web_deployment(node_names, template)
    return ZoneFixture(*objects).delete_nodes("c1")


def test_zone_without_nodes_counts_as_empty_until_a_node_returns():
    fixture = build_fixture_without_zone_c()
    (violation,) = fixture.violations
    assert (violation.skew, violation.domain_pod_counts) == (5, {"a": 5, "b": 4, "c": 0})
    assert (violation.missing_zones, violation.refusals[0].code) == (("c",), "missing-zone")
    (violation,) = fixture.publish_bodies(build_node("c2")).advance_clock().violations
    assert (violation.skew, violation.missing_zones, violation.refusals[0].code) == (5, (), "no-policy")


def test_missing_zone_extends_an_existing_violation():
    (violation,) = build_fixture_without_zone_c("a1 a1 a1 a1 b1").violations
    assert (violation.skew, [refusal.code for refusal in violation.refusals]) == (4, ["no-policy", "missing-zone"])


def test_zone_expires_seven_days_after_its_last_node():
    fixture = ZoneFixture(*build_nodes("a1 b1 c1"), *build_web_deployment(FIVE_FOUR_ZERO))
    for _ in range(24 * 8 + 5):
        fixture.advance_clock(HOUR_S)
    fixture.delete_nodes("c1")
    assert all(fixture.advance_clock(HOUR_S).violations for _ in range(24 * 7))
    assert fixture.advance_clock(7 * HOUR_S).violations == []
    published_count = len(fixture.histories)
    assert {history.name for history in fixture.advance_clock(DAY_S).histories[published_count:]} == {"a", "b"}


def test_zone_that_disappeared_during_a_restart_is_missing():
    histories = ZoneFixture(*build_nodes()).histories
    objects = *build_nodes("a1 b1"), *build_web_deployment(FIVE_FOUR_ZERO)
    assert ZoneFixture(*objects, now_s=DAY_S).violations == []
    assert ZoneFixture(*objects, histories=histories, now_s=DAY_S).violations[0].missing_zones == ("c",)


def test_outdated_history_is_ignored():
    fixture = build_fixture_without_zone_c()
    assert fixture.publish_bodies(ZoneHistory(name="c", updated_s=0.5)).advance_clock().violations


@pytest.mark.parametrize(
    ("spec_fields", "node_fields", "is_missing"),
    [
        ({}, {"taints": (GPU_TAINT,)}, False),
        ({"tolerations": (Toleration("gpu", "Exists"),)}, {"taints": (GPU_TAINT,)}, True),
        ({}, {"taints": (Taint("node.kubernetes.io/unreachable", "", "NoExecute"),), "ready": False}, True),
        ({}, {"taints": (Taint("spot", "", "PreferNoSchedule"),)}, True),
        ({"node_selector": (SelectorRequirement("pool", "DoesNotExist"),)}, {"labels": {"pool": "batch"}}, False),
        ({"required_node_affinity": (NodeAffinityTerm((SelectorRequirement(ZONE, "NotIn", ("c",)),)),)}, {}, False),
    ],
)
def test_only_zones_of_eligible_nodes_are_missing(spec_fields, node_fields, is_missing):
    fixture = build_fixture_without_zone_c(template=replace(HARD_SPREAD_SPEC, **spec_fields), **node_fields)
    assert bool(fixture.violations) == is_missing


def test_zone_is_missing_although_another_pool_has_nodes_there():
    template = replace(HARD_SPREAD_SPEC, node_selector=build_selector(labels={"pool": "web"}))
    nodes = [build_node(name, labels={"pool": "web"}) for name in ("a1", "b1", "c1")]
    fixture = ZoneFixture(*nodes, build_node("c2"), *build_web_deployment(FIVE_FOUR_ZERO, template))
    assert fixture.delete_nodes("c1").violations[0].missing_zones == ("c",)


def test_zone_with_unready_nodes_is_not_missing():
    fixture = build_fixture_without_zone_c(template=build_spread_spec(honor_taints=True))
    unready_node = build_node("c2", ready=False, taints=(Taint("node.kubernetes.io/not-ready", "", "NoSchedule"),))
    assert fixture.publish_bodies(unready_node).advance_clock().violations == []


@pytest.mark.parametrize(
    ("node_names", "template"), [("a1 b1", HARD_SPREAD_SPEC), (FIVE_FOUR_ZERO, build_spread_spec(max_skew=5))]
)
def test_missing_zone_within_max_skew_is_no_violation(node_names, template):
    assert build_fixture_without_zone_c(node_names, template).violations == []


def test_history_is_bounded_and_keeps_the_labels_that_pools_share():
    nodes = [build_node(f"c{index}", labels={"id": str(index), "pool": str(index % 3)}) for index in range(200)]
    fixture = ZoneFixture(*nodes)
    (history,) = fixture.histories
    assert len(nodes) > MAX_NODE_TYPES
    assert [node_type.labels for node_type in history.node_types] == [{ZONE: "c", "pool": pool} for pool in "012"]
    fixture.publish_bodies(build_node("c200", labels={"id": "200", "pool": "0"})).advance_clock()
    assert fixture.histories == [history]


def test_console_and_metrics_show_missing_zone():
    fixture = build_fixture_without_zone_c()
    objects = *fixture.histories, *build_nodes("a1 b1"), *build_web_deployment(FIVE_FOUR_ZERO)
    assert ConsoleFixture(*objects).get_workload_report().spread.code == "unreported"
    report = ConsoleFixture(*objects, *fixture.violations).get_workload_report()
    assert (report.spread.code, report.spread.headline) == ("missing-zone", "Skewed: a zone has lost its nodes")
    assert "5/4/0 by zone" in report.spread.details[0]
    assert [(zone.name, zone.pod_count) for zone in report.zones] == [("a", 5), ("b", 4), ("c", 0)]

    collector = ClusterMetricsCollector(ProcessorContext(fixture.view, Settings()))
    collector.on_record(build_record(fixture.violations[0]))
    collector.update_gauges(0.0)
    assert [REGISTRY.get_sample_value("trimtab_missing_zone_workloads", {"zone": zone}) for zone in "ac"] == [0, 1]
