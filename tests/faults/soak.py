"""One soak run: rounds of faults under churn, followed by the final checks."""

import contextlib
import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import orjson
from obstore.store import LocalStore

from tests.faults import snapshot_checker
from tests.faults.churn import MAX_UNAVAILABLE_PERCENT, Churn, build_workload_drivers
from tests.faults.invariant_checker import InvariantChecker
from tests.faults.plans import EXCLUSIVE_OUTAGES
from tests.faults.proxies import ApiProxy, StoreProxy
from tests.faults.supervisor import TIMEOUT_S, Supervisor
from tests.faults.topic_client import PARTITION_COUNT, TopicClient
from tests.harness.control_plane import ControlPlane
from tests.harness.kafka import KafkaBroker
from tests.harness.s3 import S3Server
from tests.harness.waiting import wait_until

EVICTIONS_PER_MINUTE = 30
_BROKER_PROPERTIES = {"log.cleaner.backoff.ms": 1000, "log.segment.delete.delay.ms": 1000}


def _cycle_shuffled(items, rng):
    while True:
        yield from rng.sample(items, len(items))


class SoakRun:
    """The components that a fault can access. `violations` describes every violated invariant."""

    def __init__(self, plan, seed):
        self._plan, self._seed = plan, seed
        self.uses_kafka = len(plan.layout) > 1
        self.partition_count, self.snapshot_interval_s = (PARTITION_COUNT, 2) if self.uses_kafka else (1, 5)
        self.history_start_s = None
        self.fault_counts, self.statistics = Counter(), Counter()
        self.violations = []

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._start_components(stack.enter_context)
            self._stop_components = stack.pop_all().close
        return self

    def __exit__(self, *_):
        self._stop_components()

    def run_rounds(self, round_count):
        """Run `round_count` rounds, or stop after the first that violates an invariant."""
        rng = random.Random(self._seed)
        outages = _cycle_shuffled(self._plan.outages, random.Random(rng.random()))
        minor_faults = _cycle_shuffled(self._plan.minor_faults, random.Random(rng.random()))
        self.supervisor.wait_until_ready()
        self.churn.start()
        try:
            for _ in range(round_count):
                self._wait_for_recovery()
                if self._list_violations():
                    break
                outage = next(outages)
                minor_fault_count = 0 if outage in EXCLUSIVE_OUTAGES else self._plan.minor_faults_per_round
                fault_sequences = [outage], list(itertools.islice(minor_faults, minor_fault_count))
                sequence_rngs = [random.Random(rng.random()) for _ in fault_sequences]
                with ThreadPoolExecutor() as pool:
                    list(pool.map(self._inject_faults, fault_sequences, sequence_rngs))
            if not self._list_violations():
                self._check_final_state()
        except AssertionError as error:
            self.violations.append(f"no recovery: {error}")
        self.violations = self._list_violations()
        self.statistics.update(self.checker.counts)
        self.statistics["changes resolved"] = sum(driver.resolved_count for driver in self.churn.drivers)
        self.statistics["pods created through the webhook"] = self.churn.created_pod_count
        self.statistics["max resident memory of a process (MiB)"] = max(self.supervisor.peak_bytes.values()) // 2**20

    def stop_sampling(self):
        """Make the metrics API fail, and wait until the snapshots hold every sample."""
        self.cluster.metrics.is_failing = True
        wait_until(self._has_saved_every_sample, TIMEOUT_S, interval_s=1)

    def _start_components(self, enter_context):
        options = {}
        flags = ["--rebalance", "--settle=2s", "--metrics-interval=1s"]
        flags += [f"--evictions-per-minute={EVICTIONS_PER_MINUTE}", f"--snapshot-interval={self.snapshot_interval_s}s"]
        flags += [f"--max-unavailable-percent={MAX_UNAVAILABLE_PERCENT}"]
        with ThreadPoolExecutor() as pool:
            components = [ControlPlane(), *([KafkaBroker(_BROKER_PROPERTIES), S3Server()] if self.uses_kafka else [])]
            self.cluster, *servers = pool.map(enter_context, components)
        if self.uses_kafka:
            self.kafka, s3 = servers
            self.snapshots = snapshot_checker.SnapshotChecker(s3.store, PARTITION_COUNT)
            self.store_proxy = enter_context(StoreProxy(s3.endpoint, self.snapshots.on_write))
            options = {"kafka": self.kafka, "store": s3.url, "env": s3.env | {"AWS_ENDPOINT_URL": self.store_proxy.url}}
            flags += [f"--partitions={PARTITION_COUNT}", "--kafka-session-timeout=6s"]
        self.api_proxy = enter_context(ApiProxy(self.cluster))
        self.checker = enter_context(InvariantChecker(self.cluster, EVICTIONS_PER_MINUTE))
        self.churn = enter_context(
            Churn(self.cluster, self.checker, build_workload_drivers(self._plan.is_small), self._seed)
        )
        self.supervisor = enter_context(Supervisor(self.cluster, self.api_proxy, self._plan.layout, *flags, **options))
        if self.uses_kafka:
            self.topics = TopicClient(self.kafka.address, self.supervisor.topic_prefix)
        else:
            self.supervisor.on_kill_or_suspend = self.checker.record_webhook_outage
            self.snapshots = snapshot_checker.SnapshotChecker(LocalStore(self.supervisor.store, mkdir=True), 1)

    def _inject_faults(self, faults, rng):
        for fault in faults:
            time.sleep(rng.uniform(0, 1))
            self._print_progress(fault.__name__)
            self.fault_counts[fault.__name__] += 1
            try:
                fault(self, random.Random(rng.random()))
            except AssertionError as error:
                self.violations.append(f"{fault.__name__}: {error}")
                return

    def _wait_for_recovery(self):
        """Wait until Trimtab evicts or resizes a pod again, so that the next round starts from a working system."""
        start_s, initial_count = time.monotonic(), len(self.checker.list_disruptions())
        self.supervisor.wait_until_ready()
        wait_until(
            lambda: len(self.checker.list_disruptions()) > initial_count,
            TIMEOUT_S,
            description="a pod is evicted or resized",
            interval_s=0.5,
        )
        statistic = "max delay from the end of a round to the next action (s)"
        self.statistics[statistic] = max(self.statistics[statistic], round(time.monotonic() - start_s))
        self._compare_snapshots()

    def _check_final_state(self):
        self._print_progress("waiting for the cluster to converge")
        self.supervisor.wait_until_ready()
        self.churn.wait_for_convergence()
        if self.uses_kafka:
            self.stop_sampling()
            self._compare_snapshots()
            wait_until(self._has_expected_recommendations, TIMEOUT_S, interval_s=1)
            self.statistics["usage records compared"] = sum(
                len(self.topics.read_sample_history(partition)) for partition in range(PARTITION_COUNT)
            )

    def _has_saved_every_sample(self):
        return all(
            self.snapshots.list_snapshots(partition)[-1].offset > self.topics.read_samples(partition)[-1].offset
            for partition in range(PARTITION_COUNT)
        )

    def _compare_snapshots(self):
        for partition in range(PARTITION_COUNT) if self.uses_kafka else ():
            for snapshot in self.snapshots.list_snapshots(partition)[-1:]:
                expected_model = snapshot_checker.build_reference_model(
                    self.topics.read_sample_history(partition, snapshot.offset)
                )
                if differences := snapshot_checker.find_differences(
                    snapshot_checker.restore_model(snapshot), expected_model
                ):
                    self.violations.append(
                        f"samples: {snapshot.path} differs from the reference model in {differences}"
                    )

    def _has_expected_recommendations(self):
        for partition in range(PARTITION_COUNT):
            latest_values = {
                message.key: message.value for message in self.topics.read_messages("recommendations", partition)
            }
            bodies = (orjson.loads(value)["body"] for value in latest_values.values() if value)
            recommendations = {body["workload"][2]: body for body in bodies if body["type"] == "Recommendation"}
            history = self.topics.read_sample_history(partition)
            model = snapshot_checker.build_reference_model(history)
            # A target can change at an hour boundary, but is only recomputed after a new sample.
            last_sample_targets, current_targets = (
                snapshot_checker.compute_targets(model, time_s)
                for time_s in (history[-1].timestamp / 1000, time.time())
            )
            for name, expected_target in current_targets.items():
                assert name in recommendations, f"{name} has no recommendation"
                target = list(recommendations[name]["containers"][0]["target"].values())
                assert target in (expected_target, last_sample_targets[name]), (
                    f"{name} has target {target}, expected {expected_target}"
                )
        return True

    def _print_progress(self, text):
        print(f"{time.strftime('%X', time.gmtime())} {'kafka' if self.uses_kafka else 'embedded':8} {text}", flush=True)

    def _list_violations(self):
        violation_lists = (
            self.violations,
            self.checker.list_violations(),
            self.churn.violations,
            self.supervisor.list_violations(),
            self.snapshots.violations,
        )
        return list(dict.fromkeys(itertools.chain(*violation_lists)))
