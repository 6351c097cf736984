"""One run of the surge soak. Its checks use only the API server's watch, lists and audit log."""

import contextlib
import functools
import itertools
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.faults.proxies import ApiProxy
from tests.faults.supervisor import TIMEOUT_S, Supervisor
from tests.faults.surge.steps import STEPS, kill_after_release
from tests.faults.surge.workloads import NAMESPACE, SurgeWorkload
from tests.faults.topic_client import TopicClient
from tests.harness import objects
from tests.harness.control_plane import ControlPlane
from tests.harness.kafka import KafkaBroker
from tests.harness.staging import add_nodes
from tests.harness.waiting import wait_until
from tests.support.cluster_operations import install_crds
from tests.support.readiness_monitor import ReadinessMonitor

_OTHER_SERVICES = "watcher recommender updater topology admission"
_FLAGS = ("--surge", "--rebalance", "--settle=0s", "--evictions-per-minute=100")
_VARIANTS = ((True, True), (False, True), (True, False), (False, False))  # `needs_move` and `has_pdb`


class SurgeSoakRun:
    """Has the interface of `SoakRun`. A round covers each of `steps` with the evictor's state, and then without it.

    The state is the store, or on Kafka the topic `actions`. A step meets a move or a resize, with or without a PDB,
    and four rounds cover every combination.
    """

    def __init__(self, *, uses_kafka, seed, steps=STEPS):
        self.uses_kafka, self._seed, self._steps = uses_kafka, seed, steps
        self.fault_counts, self.statistics = Counter(), Counter()
        self.violations = []

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def run_rounds(self, round_count):
        """Run `round_count` rounds, or stop after the first step that violates an invariant."""
        schedule = [
            (step, erases_state, (self._seed + round_index + 3 * erases_state + step_index) % 4)
            for erases_state, round_index in itertools.product((False, True), range(round_count))
            for step_index, step in enumerate(self._steps)
        ]
        self._start_cluster([variant for _, _, variant in schedule])
        self._start_trimtab()
        try:
            for (step, erases_state, _), workload in zip(schedule, self._workloads, strict=True):
                self._print_progress(f"{step.__name__} {workload.name}{', erasing its state' * erases_state}")
                self.fault_counts[step.__name__] += 1
                step(self, workload, functools.partial(self._stop_evictor, erases_state))
                # After this kill, an embedded process misses the replacement's admission, and backs off for a minute.
                may_back_off = step is kill_after_release and not (self.uses_kafka or erases_state)
                self._wait_for_workloads(
                    [workload], SurgeWorkload.is_settled if may_back_off else SurgeWorkload.is_converged
                )
                if self._list_violations():
                    break
            else:
                self._print_progress("waiting for the cluster to converge")
                self._wait_for_workloads(self._workloads, SurgeWorkload.is_converged)
                self._check_final_state()
        except AssertionError as error:
            self.violations.append(f"no recovery: {error}")
        self.violations = self._list_violations()

    def _start_cluster(self, variants):
        with ThreadPoolExecutor() as pool:
            components = [ControlPlane(ready_delay_s=0.3), *([KafkaBroker()] if self.uses_kafka else [])]
            self.cluster, *self._brokers = pool.map(self._stack.enter_context, components)
        install_crds(self.cluster)
        self.cluster.api.create(*map(objects.build_namespace, ("trimtab", NAMESPACE)))
        nodes = [objects.build_node(f"{zone}1", f"zone-{zone}", cpu="256", memory="1Ti", pods="999") for zone in "abc"]
        add_nodes(self.cluster, *nodes[:2])
        self._workloads = [
            SurgeWorkload(
                self.cluster, f"{'move' if needs_move else 'resize'}{index}", needs_move=needs_move, has_pdb=has_pdb
            )
            for index, (needs_move, has_pdb) in enumerate(_VARIANTS[variant] for variant in variants)
        ]
        for workload in self._workloads:
            workload.create()
        self._wait_for_workloads(self._workloads, SurgeWorkload.is_settled)
        add_nodes(self.cluster, nodes[2])
        # The allocation score then outweighs the spread score, so that every move to this node needs steering.
        self.cluster.api.create(objects.build_pod("filler", cpu="240", memory="960Gi", nodeName="c1"))
        self._monitor = self._stack.enter_context(ReadinessMonitor(self.cluster.api))

    def _start_trimtab(self):
        self.api_proxy = self._stack.enter_context(ApiProxy(self.cluster))
        layout, flags, options = {"surge-embedded": f"{_OTHER_SERVICES} evictor"}, _FLAGS, {}
        if self.uses_kafka:
            layout = {"surge-evictor": "evictor", "surge-others": _OTHER_SERVICES}
            flags, options = (*_FLAGS, "--partitions=1"), {"kafka": self._brokers[0]}
        self.supervisor = self._stack.enter_context(Supervisor(self.cluster, self.api_proxy, layout, *flags, **options))
        self.supervisor.wait_until_ready()

    @contextlib.contextmanager
    def _stop_evictor(self, erases_state):
        with self.supervisor.stop_temporarily(*self.supervisor.list_process_names("evictor")):
            # Its holder is dead, so the successor need not wait 15 s for the Lease.
            self.cluster.api.patch("Lease", "trimtab-evictor", "trimtab", {"spec": {"holderIdentity": ""}})
            if erases_state and self.uses_kafka:
                topics = TopicClient(self._brokers[0].address, self.supervisor.topic_prefix)
                topics.delete_records_before("actions", 0, -1)  # The offset -1 is the end of the partition.
            elif erases_state:
                shutil.rmtree(self.supervisor.store)
            self.statistics["kills with the state erased" if erases_state else "kills with the state kept"] += 1
            yield

    def _wait_for_workloads(self, workloads, predicate):
        for workload in workloads:
            description = f"{predicate.__name__} of {workload.name}"
            wait_until(functools.partial(predicate, workload), TIMEOUT_S, description=description, interval_s=0.25)

    def _check_final_state(self):
        pods = self.cluster.api.list_active_pods(NAMESPACE)
        ownerless_names = [pod["metadata"]["name"] for pod in pods if not pod["metadata"].get("ownerReferences")]
        self.violations += [f"leak: {name} has no owner" for name in ownerless_names]
        wait_until(lambda: self._monitor.count_ready_pods(NAMESPACE) == len(pods), description="the watch is current")
        self.statistics["evictions"] = len(self.cluster.audit.list_evictions())
        self.statistics["steered pods at the end"] = sum(
            "trimtab.io/steered" in pod["metadata"].get("annotations", {}) for pod in pods
        )
        self.statistics["ownerless pods at the end"] = len(ownerless_names)

    def _list_violations(self):
        violations = [*self.violations, *self.supervisor.list_violations()]
        eviction_counts = Counter(call.name.partition("-")[0] for call in self.cluster.audit.list_evictions())
        for workload in self._workloads:
            if (ready_count := self._monitor.min_ready_counts[NAMESPACE, workload.name]) < workload.min_ready_count:
                violations.append(
                    f"availability: {workload.name} had {ready_count} of {workload.min_ready_count} Ready"
                )
            if eviction_counts[workload.name] > workload.max_evictions:
                violations.append(f"duplicate: {workload.name} had {eviction_counts[workload.name]} evictions")
        violations += (f"gate: {call.name} was deleted" for call in self.cluster.audit.list_writes(verb="delete"))
        return list(dict.fromkeys(violations))

    def _print_progress(self, text):
        print(f"{time.strftime('%X', time.gmtime())} {'kafka' if self.uses_kafka else 'embedded':8} {text}", flush=True)
