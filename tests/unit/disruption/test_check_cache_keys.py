"""Sharing a check's result between candidates with equal cache keys changes no decision."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.disruption_scenarios import build_spread_deployment, build_web_pdb
from tests.support.fake_cluster import FakeCluster
from trimtab.cluster.selectors import build_selector
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate import GATE_CHECKS

POD_FIELDS = ({}, {"ready": False}, {"ready_since_s": 600.0}, {"labels": {"app": "web", "role": "primary"}})
PRIMARY_PDB = replace(build_web_pdb(1), selector=build_selector(labels={"role": "primary"}))


def run_cluster(fields_by_pod):
    cluster = FakeCluster(*build_spread_deployment(min_ready_s=15), PRIMARY_PDB, rebalance=True)
    for pod, fields in zip(cluster.list_pods(), fields_by_pod, strict=True):
        cluster.put_object(replace(pod, **fields))
    return cluster.send_recommendation("200m/256Mi").run(25).records


@settings(derandomize=True, database=None, max_examples=25, deadline=None)
@given(st.lists(st.sampled_from(POD_FIELDS), min_size=6, max_size=6))
def test_cached_checks_match_uncached_checks(fields_by_pod):
    with pytest.MonkeyPatch.context() as monkeypatch:
        for check in GATE_CHECKS:
            monkeypatch.setattr(type(check), "get_cache_key", GateCheck.get_cache_key)
        expected_records = run_cluster(fields_by_pod)
    assert run_cluster(fields_by_pod) == expected_records
