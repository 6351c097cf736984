"""Checks invariants against the API server's watch and audit log. It shares no code with the product."""

import bisect
import contextlib
import math
import re
import threading
import time
from collections import Counter
from dataclasses import dataclass

from tests.harness.api import CONNECTION_ERRORS, HarnessApiError, get_condition, is_ready
from tests.harness.pod_status import get_workload_name

TEMPLATE_CPU = "100m"
_WEBHOOK_RECOVERY_S = 120  # how long a webhook may be down after its process was killed or suspended
MAX_REPLACEMENT_DELAY_S = 30  # from an eviction to its replacement, where a policy denies Trimtab's size
_ADMISSION_ANNOTATIONS = {"trimtab.io/original-sizes", "trimtab.io/steered", "vpaUpdates"}
_ADMISSION_DENIAL = re.compile("denied|webhook|is invalid")


@dataclass
class WorkloadExpectations:
    """What Trimtab may do to one workload."""

    replicas: int = 0
    max_unavailable: int = 0
    """The lower of the limits from --max-unavailable-percent and from the PDB."""
    restarts_on_resize: bool = False
    cpu: str | None = None
    """The CPU request that its VPA object specifies; None if its pods may only be rebalanced."""
    allowed_disruptions: int = 0
    """How many more evictions or resizes the current change justifies."""
    failed_open_s: float | None = None
    """When a replacement was created while the webhook was down. Trimtab must then back off."""
    is_capped: bool = False
    """Whether a policy denies the size that its VPA object specifies, so its pods must keep the template's size."""
    evicted_s: float | None = None
    """When a pod was evicted whose replacement does not exist yet."""


@dataclass
class Pause:
    """A None `namespace` or `workload` matches all. The pause must be in effect from `effective_s` to `end_s`."""

    namespace: str | None
    workload: str | None
    effective_s: float = math.inf
    end_s: float = math.inf
    is_removed: bool = False

    def matches_pod(self, namespace, pod_name):
        return self.namespace in (None, namespace) and self.workload in (None, pod_name.split("-")[0])

    def is_effective(self, time_s):
        return self.effective_s < time_s < self.end_s


def get_cpu_request(pod):
    return pod["spec"]["containers"][0]["resources"]["requests"]["cpu"]


def get_zone(pod):
    return pod["spec"].get("nodeName", " ")[0]


def compute_skew(pods):
    counts = [sum(get_zone(pod) == zone for pod in pods) for zone in "abc"]
    return max(counts) - min(counts)


def _is_evicted(pod):
    return get_condition(pod, "DisruptionTarget").get("reason") == "EvictionByEvictionAPI"


def _is_resizing(pod):
    statuses = pod["status"].get("containerStatuses", ())
    return any(
        status.get("resources", {}).get("requests", {}).get("cpu") != get_cpu_request(pod) for status in statuses
    )


class InvariantChecker:
    """Collects violations. A workload with no entry in `expectations_by_workload` must not be disrupted."""

    def __init__(self, cluster, evictions_per_minute):
        self._api, self._audit, self._evictions_per_minute = cluster.api, cluster.audit, evictions_per_minute
        self._pods = {}
        self._lock = threading.Lock()
        self._is_closed = False
        self._forbidden_intervals = []
        self._clock_skews = []
        self._webhook_outage_times_s = []
        self.expectations_by_workload = {}
        self.pauses = []
        self.violations = []
        self.counts = Counter()

    def __enter__(self):
        threading.Thread(target=self._watch_pods, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._is_closed = True

    def list_active_pods(self, workload):
        with self._lock:
            pods = [pod for pod in self._pods.values() if get_workload_name(pod) == workload]
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"] and not _is_evicted(pod)]

    def list_available_pods(self, workload):
        return [pod for pod in self.list_active_pods(workload) if is_ready(pod) and not _is_resizing(pod)]

    def forbid_disruptions(self, reason, start_s, end_s):
        """Report every eviction or resize between `start_s` and `end_s` as a violation, labelled `reason`."""
        self._forbidden_intervals.append((reason, start_s, end_s))

    def allow_clock_skew(self, skew_s, start_s, end_s):
        """Shorten the rate limit's window by the evictor's clock error, `skew_s`, from `start_s` to `end_s`."""
        self._clock_skews.append((abs(skew_s), start_s, end_s))

    def record_webhook_outage(self):
        """Record that the only webhook is about to be killed or suspended. Only this permits an unsized replacement."""
        self._webhook_outage_times_s.append(time.time())

    def list_disruptions(self):
        return self._audit.list_evictions(user="trimtab") + self._audit.list_resizes(user="trimtab")

    def list_violations(self):
        evictions = self._audit.list_evictions(user="trimtab")
        eviction_counts = Counter(call.body["deleteOptions"].get("preconditions", {}).get("uid") for call in evictions)
        restarting_resizes = [
            call
            for call in self._audit.list_resizes(user="trimtab")
            if self.expectations_by_workload.get(call.name.rsplit("-", 2)[0], WorkloadExpectations()).restarts_on_resize
        ]
        self.counts["evictions"], self.counts["resizes"] = len(evictions), len(self.list_disruptions()) - len(evictions)
        return [
            *self.violations,
            *(
                f"duplicate: {count} evictions named the UID {uid}"
                for uid, count in eviction_counts.items()
                if count > 1 or not uid
            ),
            # The watch has a gap wherever the API server restarted, and the audit log has none.
            *(
                f"protected: {call.name} was disrupted"
                for call in self.list_disruptions()
                if call.name.split("-")[0] not in self.expectations_by_workload
            ),
            *(
                f"gate: {call.verb} of pod {call.name}"
                for call in self._audit.list_writes(user="trimtab", resource="pods")
            ),
            *self._find_rate_violations(sorted(call.time_s for call in evictions + restarting_resizes)),
            *(
                f"{reason}: {call.name} was disrupted in a forbidden interval"
                for reason, start_s, end_s in self._forbidden_intervals
                for call in self.list_disruptions()
                if start_s < call.time_s < end_s
            ),
            *(
                f"paused: {call.name} was evicted or resized"
                for pause in self.pauses
                for call in self.list_disruptions()
                if pause.is_effective(call.time_s) and pause.matches_pod(call.namespace, call.name)
            ),
            *self._find_denied_creations(),
        ]

    def _find_denied_creations(self):
        """Yield a violation for each FailedCreate Event caused by admission, except those of capped workloads."""
        events = []
        with contextlib.suppress(HarnessApiError, *CONNECTION_ERRORS):  # The Events remain for the next call.
            events = self._api.request("GET", "/api/v1/events?fieldSelector=reason%3DFailedCreate")["items"]
        for event in events:
            owner = event["involvedObject"]["name"]
            is_capped = self.expectations_by_workload.get(owner.split("-")[0], WorkloadExpectations()).is_capped
            if not is_capped and _ADMISSION_DENIAL.search(event["message"]):
                yield f"admission: {owner} could not create a pod: {event['message']}"

    def _find_rate_violations(self, times_s):
        for index, time_s in enumerate(times_s):
            total_skew_s = sum(skew_s for skew_s, start_s, end_s in self._clock_skews if start_s - 60 < time_s < end_s)
            count = bisect.bisect_left(times_s, time_s + 60 - total_skew_s) - index
            self.counts["max disruptions per minute"] = max(self.counts["max disruptions per minute"], count)
        if self.counts["max disruptions per minute"] > self._evictions_per_minute:
            yield f"rate: {self.counts['max disruptions per minute']} disruptions in one minute"

    def _watch_pods(self):
        resource_version = None
        while not self._is_closed:
            with contextlib.suppress(HarnessApiError, *CONNECTION_ERRORS):
                resource_version = resource_version or self._relist_pods()
                for event_type, pod in self._api.watch("Pod", resource_version=resource_version, timeout_s=3600):
                    resource_version = pod["metadata"].get("resourceVersion")
                    if event_type == "ERROR" or self._is_closed:
                        break
                    self._handle_pod_event(pod, is_deleted=event_type == "DELETED")
            time.sleep(0.1)

    def _relist_pods(self):
        """List the pods and return the resource version. A restarted API server cannot replay missed events."""
        pod_list = self._api.request("GET", "/api/v1/pods")
        pods = {pod["metadata"]["uid"]: pod for pod in pod_list["items"]}
        for uid in pods.keys() - self._pods.keys():
            self._check_created_pod(pods[uid])
        with self._lock:
            self._pods = pods
        return pod_list["metadata"]["resourceVersion"]

    def _handle_pod_event(self, pod, is_deleted):
        uid = pod["metadata"]["uid"]
        if (previous_pod := self._pods.get(uid)) is None:
            self._check_created_pod(pod)
        elif _is_evicted(pod) and not _is_evicted(previous_pod):
            self._check_disruption(previous_pod, "evicted")
        elif get_cpu_request(pod) != get_cpu_request(previous_pod):
            self._check_disruption(previous_pod, "resized")
        with self._lock:
            self._pods[uid] = pod
            if is_deleted:
                del self._pods[uid]

    def _check_created_pod(self, pod):
        expectations, metadata = self.expectations_by_workload.get(get_workload_name(pod)), pod["metadata"]
        pauses = [
            pause
            for pause in self.pauses
            if not pause.is_removed and pause.matches_pod(metadata["namespace"], metadata["name"])
        ]
        if any(pause.is_effective(time.time()) for pause in pauses):
            self._check_unchanged(pod, expectations)
        if expectations is None or expectations.cpu in (None, get_cpu_request(pod)):
            return
        if expectations.is_capped:
            self._record_capped_replacement(pod, expectations)
            return
        if pauses and get_cpu_request(pod) == TEMPLATE_CPU:
            expectations.allowed_disruptions += 1  # The pod is resized after the pause.
            return
        if get_cpu_request(pod) != TEMPLATE_CPU:
            self._add_violation(
                "outdated size", pod, f"was created with {get_cpu_request(pod)}, not {expectations.cpu}"
            )
        elif not any(time.time() - outage_s < _WEBHOOK_RECOVERY_S for outage_s in self._webhook_outage_times_s):
            self._add_violation("wasted eviction", pod, "was not sized, though no webhook had been killed or suspended")
        self.counts["replacements that no webhook sized"] += 1
        expectations.failed_open_s = expectations.failed_open_s or time.time()

    def _check_unchanged(self, pod, expectations):
        is_changed = _ADMISSION_ANNOTATIONS & pod["metadata"].get("annotations", {}).keys() or "affinity" in pod["spec"]
        if is_changed or get_cpu_request(pod) != TEMPLATE_CPU:
            self._add_violation("paused", pod, "was sized or steered")
        self.counts["pods of sized workloads created during a pause"] += bool(expectations and expectations.cpu)

    def _record_capped_replacement(self, pod, expectations):
        delay_s, expectations.evicted_s = time.time() - (expectations.evicted_s or time.time()), None
        statistic = "max replacement delay of a capped workload (s)"
        self.counts[statistic] = max(self.counts[statistic], math.ceil(delay_s))
        if delay_s > MAX_REPLACEMENT_DELAY_S:
            self._add_violation("capped", pod, f"was created {delay_s:.0f} s after the eviction")

    def _check_disruption(self, pod, disruption):
        self.counts["disruptions checked on the watch"] += 1
        workload = get_workload_name(pod)
        if (expectations := self.expectations_by_workload.get(workload)) is None:
            self._add_violation("protected", pod, f"was {disruption}")
            return
        if disruption == "evicted" and expectations.is_capped:
            expectations.evicted_s = time.time()
        expectations.allowed_disruptions -= 1
        if expectations.allowed_disruptions < 0:
            self._add_violation(
                "duplicate", pod, f"was {disruption}, though its workload had no allowed disruptions left"
            )
        if expectations.failed_open_s:
            self._add_violation("backoff", pod, f"was {disruption} after a replacement had kept its old size")
        if get_cpu_request(pod) == expectations.cpu or (
            expectations.cpu is None and not self._is_in_overloaded_zone(pod)
        ):
            self._add_violation("unnecessary", pod, f"was {disruption}, though it had the expected size or zone")
        if disruption == "evicted" or expectations.restarts_on_resize:
            remaining_pods = [
                other_pod
                for other_pod in self.list_available_pods(workload)
                if other_pod["metadata"]["uid"] != pod["metadata"]["uid"]
            ]
            if is_ready(pod) and expectations.replicas - len(remaining_pods) > expectations.max_unavailable:
                self._add_violation(
                    "max unavailable",
                    pod,
                    f"was {disruption}, which left {len(remaining_pods)} of {expectations.replicas} pods Ready",
                )

    def _is_in_overloaded_zone(self, pod):
        counts = Counter(map(get_zone, self.list_active_pods(get_workload_name(pod))))
        return counts[get_zone(pod)] - min(counts[zone] for zone in "abc") > 1

    def _add_violation(self, invariant, pod, detail):
        self.violations.append(
            f"{invariant}: at {time.strftime('%X', time.gmtime())} {pod['metadata']['name']} {detail}"
        )
