"""The outage simulation of each zone, run in a worker thread and cached."""

import asyncio
from collections import Counter
from functools import partial

from msgspec import Struct, field

from trimtab.analysis.outage_simulation import OutageResult, WorkloadImpact, simulate_outage
from trimtab.api.labels import ZONE_LABEL
from trimtab.api.objects import KubeObject, Pod
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.autoscaling.recommendations import RecommendationStore
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings
from trimtab_console.formatters import format_name_list
from trimtab_console.store.state import ConsoleState
from trimtab_console.store.workload_lookup import NoSuchResourceError

_RESULT_TTL_S = 60.0
_SMALL_CLUSTER_PODS = 2000  # up to this pod count, every request simulates all zones


class OutageSummary(Struct, frozen=True):
    """All counts but `lost_pod_count` are of workloads. One workload may be included in several."""

    simulated_s: float = field(name="drilled_s")
    lost_pod_count: int = field(name="pods_lost")
    affected_count: int = field(name="workloads_hit")
    at_risk_count: int = field(name="at_risk")
    unavailable_count: int = field(name="lose_all")
    pdb_violation_count: int = field(name="break_budget")
    unschedulable_count: int = field(name="stay_pending")


class ZoneOutage(Struct, frozen=True):
    name: str
    node_count: int = field(name="nodes")
    summary: OutageSummary | None = field(name="outcome")  # `None` until the zone has been simulated
    is_down: bool = field(default=False, name="down")  # None of its nodes is Ready now.


class OutagePage(Struct, frozen=True):
    zones: list[ZoneOutage]
    selected_zone: ZoneOutage | None = field(name="zone")
    at_risk: list[WorkloadImpact]  # in an outage of `selected_zone`, the most severe first


class ZoneOutageCache:
    def __init__(self, state: ConsoleState) -> None:
        self._state = state
        self._results: dict[str, tuple[OutageSummary, list[WorkloadImpact]]] = {}
        self._view_revision = -1
        self._simulation_lock = asyncio.Lock()

    async def build_page(self, zone: str, now_s: float) -> OutagePage:
        """Return the page for `zone`. If it is empty, select the simulated zone with the most workloads at risk."""
        async with self._simulation_lock:
            view, zone_names = self._state.view, self._state.list_zones()
            if zone and zone not in zone_names:
                choices = format_name_list(zone_names, 10) or "unlabelled"
                raise NoSuchResourceError(f"no node is in zone {zone}; the zones are {choices}")
            pod_count = sum(len(namespace.get_objects(Pod)) for namespace in view.namespaces.values())
            is_small = pod_count <= _SMALL_CLUSTER_PODS
            ttl_s = 0 if is_small and self._view_revision != view.revision else _RESULT_TTL_S
            self._view_revision = view.revision
            self._results = {
                name: result for name, result in self._results.items() if now_s < result[0].simulated_s + ttl_s
            }
            node_counts = Counter(node.labels.get(ZONE_LABEL) for node in view.nodes.values())
            missing_zones = [name for name in zone_names if (is_small or name == zone) and name not in self._results]
            if missing_zones:
                # Objects are immutable, so a list of them is a snapshot that the thread can read without a lock.
                objects, settings = _list_objects(view), self._state.settings
                # Without admission, a replacement gets the size of its template.
                is_sized = self._state.activity.admission_acks.has_live_replica(now_s) and not settings.dry_run
                store = self._state.sizing.pod_sizer.copy_store() if is_sized else RecommendationStore(ClusterView())
                for result in await asyncio.to_thread(_simulate_zones, objects, missing_zones, settings, store):
                    at_risk = [impact for impact in result.impacts if impact.is_at_risk]
                    self._results[result.label_value] = (_summarize_outage(result, now_s), at_risk)
        summaries = {name: summary for name, (summary, _) in self._results.items() if name in zone_names}
        down_zones = self._state.list_down_zones()
        zones = {
            name: ZoneOutage(name, node_counts[name], summaries.get(name), name in down_zones) for name in zone_names
        }
        zone = zone or max(summaries, key=lambda name: (name in down_zones, summaries[name].at_risk_count), default="")
        return OutagePage(list(zones.values()), zones.get(zone), self._results[zone][1] if zone else [])


def _list_objects(view: ClusterView) -> list[KubeObject]:
    objects: list[KubeObject] = []
    for scope in (view, *view.namespaces.values()):
        for objects_by_name in scope.by_kind.values():
            objects += objects_by_name.values()
    return objects


def _simulate_zones(
    objects: list[KubeObject], zones: list[str], settings: Settings, store: RecommendationStore
) -> list[OutageResult]:
    view = ClusterView.from_objects(objects)
    mutate_pod = partial(PodSizer(view, settings, store).mutate_pod, may_be_canary=False)
    return [simulate_outage(view, ZONE_LABEL, zone, settings, mutate_pod) for zone in zones]


def _summarize_outage(result: OutageResult, now_s: float) -> OutageSummary:
    impacts = result.impacts
    return OutageSummary(
        simulated_s=now_s,
        lost_pod_count=sum(impact.lost_pod_count for impact in impacts),
        affected_count=len(impacts),
        at_risk_count=sum(impact.is_at_risk for impact in impacts),
        unavailable_count=sum(impact.loses_all_pods for impact in impacts),
        pdb_violation_count=sum(bool(impact.violated_pdbs) for impact in impacts),
        unschedulable_count=sum(bool(impact.unschedulable_pods) for impact in impacts),
    )
