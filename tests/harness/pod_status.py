"""Pure functions that build the node and pod status that a kubelet reports."""

import hashlib
import math
from dataclasses import dataclass, field
from datetime import UTC, datetime

from trimtab.units import MIB, parse_quantity

MIN_SANDBOX_MEMORY_BYTES = 3 * MIB  # Under a lower pod limit, the runtime is OOM-killed while it creates the sandbox.
KUBELET_CONDITIONS = {
    "PodScheduled",
    "PodReadyToStartContainers",
    "Initialized",
    "ContainersReady",
    "Ready",
    "PodResizePending",
    "PodResizeInProgress",
}


def format_timestamp(time_s):
    return datetime.fromtimestamp(time_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass
class FakeContainer:
    """A running container: `allocated` is what the kubelet has accepted, `actuated` what the runtime has applied."""

    allocated: dict
    actuated: dict
    started_s: float
    ready_s: float
    restart_count: int = 0
    last_exit: dict | None = None
    is_backing_off: bool = False

    def terminate(self, now_s, reason, exit_code):
        times = {"startedAt": format_timestamp(self.started_s), "finishedAt": format_timestamp(now_s)}
        self.last_exit = {"exitCode": exit_code, "reason": reason, **times}

    def restart(self, now_s, ready_delay_s):
        self.started_s, self.ready_s = now_s, now_s + ready_delay_s
        self.restart_count += 1
        self.is_backing_off = False


@dataclass
class PodSandbox:
    """The kubelet's state for one pod."""

    started_s: float
    containers: dict[str, FakeContainer]
    memory_limit_bytes: float
    """The limit of the pod's cgroup, which is infinite unless every container has a limit."""
    resize_conditions: dict[str, dict] = field(default_factory=dict)
    resize_due_s: float | None = None
    restart_due_s: float | None = None
    stop_due_s: float | None = None
    terminal_status: dict | None = None
    """The phase, and optionally the reason and message, of a terminated pod."""

    @property
    def is_created(self):
        return self.memory_limit_bytes >= MIN_SANDBOX_MEMORY_BYTES


def get_long_running_containers(pod):
    """Return the pod's containers and native sidecars."""
    sidecars = [
        container for container in pod["spec"].get("initContainers", []) if container.get("restartPolicy") == "Always"
    ]
    return pod["spec"]["containers"] + sidecars


def get_workload_name(pod):
    """Return the name of the Deployment or other controller of `pod`, or the name of a bare pod."""
    metadata = pod["metadata"]
    # During a surge a pod lacks its hash label, its owner or both.
    if "trimtab.io/released" in metadata.get("annotations", {}) and "generateName" in metadata:
        return metadata["generateName"].rsplit("-", 2)[0]
    template_hash = metadata.get("labels", {}).get("pod-template-hash", "")
    orphan_name = metadata.get("generateName", "").removesuffix("-") if template_hash else ""
    owner = metadata["ownerReferences"][0]["name"] if "ownerReferences" in metadata else orphan_name or metadata["name"]
    return owner.removesuffix(f"-{template_hash}")


def compute_pod_memory_limit(pod):
    containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
    limits = {spec["name"]: spec.get("resources", {}).get("limits", {}).get("memory") for spec in containers}
    if not all(limit and parse_quantity(limit) for limit in limits.values()):
        return math.inf
    total_bytes = sum(parse_quantity(limits[spec["name"]]) for spec in get_long_running_containers(pod))
    return max(total_bytes, *map(parse_quantity, limits.values()))


def build_sandbox(pod, started_s, ready_s):
    containers = {
        spec["name"]: FakeContainer(spec.get("resources", {}), spec.get("resources", {}), started_s, ready_s)
        for spec in get_long_running_containers(pod)
    }
    return PodSandbox(started_s, containers, compute_pod_memory_limit(pod))


def build_pod_status(pod, sandbox, now_s, passes_probes=True):
    old_status = pod.get("status", {})
    statuses = {
        key: [_build_container_status(pod, spec, sandbox, now_s, passes_probes) for spec in pod["spec"][spec_key]]
        for key, spec_key in [("initContainerStatuses", "initContainers"), ("containerStatuses", "containers")]
        if spec_key in pod["spec"]
    }
    readiness = {"status": "True"}
    if unready_names := [status["name"] for group in statuses.values() for status in group if not status["ready"]]:
        message = f"containers with unready status: [{' '.join(unready_names)}]"
        readiness = {"status": "False", "reason": "ContainersNotReady", "message": message}
    conditions = {
        **sandbox.resize_conditions,
        "PodReadyToStartContainers": {"status": str(sandbox.is_created and not sandbox.terminal_status)},
        "Initialized": {"status": "True"},
        "Ready": readiness,
        "ContainersReady": readiness,
        "PodScheduled": {"status": "True"},
    }
    previous_conditions = {condition["type"]: condition for condition in old_status.get("conditions", [])}
    observed = {"observedGeneration": pod["metadata"].get("generation", 1)}
    # The conditions of a pod's first status date from its start time, which may be backdated.
    changed_s = now_s if "startTime" in old_status else sandbox.started_s
    return {
        **old_status,
        **statuses,
        **observed,
        "phase": "Running" if sandbox.is_created else "Pending",
        "startTime": format_timestamp(sandbox.started_s),
        "hostIP": "127.0.0.1",
        "podIP": "127.0.0.1",
        "conditions": [condition for name, condition in previous_conditions.items() if name not in KUBELET_CONDITIONS]
        + [
            _build_condition(name, observed | fields, previous_conditions.get(name, {}), changed_s)
            for name, fields in conditions.items()
        ],
        **(sandbox.terminal_status or {}),
    }


def build_node_conditions(now_s, is_ready=True, has_memory_pressure=False):
    states = {
        "MemoryPressure": (has_memory_pressure, f"KubeletHas{'Ins' if has_memory_pressure else 'S'}ufficientMemory"),
        "DiskPressure": (False, "KubeletHasNoDiskPressure"),
        "PIDPressure": (False, "KubeletHasSufficientPID"),
        "Ready": (is_ready, "KubeletReady" if is_ready else "KubeletNotReady"),
    }
    times = {"lastHeartbeatTime": format_timestamp(now_s), "lastTransitionTime": format_timestamp(now_s)}
    return [
        {"type": name, "status": str(is_true), "reason": reason, **times} for name, (is_true, reason) in states.items()
    ]


def _build_condition(name, fields, previous_condition, now_s):
    transition_time = (
        previous_condition["lastTransitionTime"]
        if previous_condition.get("status") == fields["status"]
        else format_timestamp(now_s)
    )
    return {"type": name, "lastProbeTime": None, "lastTransitionTime": transition_time, **fields}


def _build_container_status(pod, spec, sandbox, now_s, passes_probes):
    container = sandbox.containers.get(spec["name"])
    restart_count = container.restart_count if container else 0
    container_id = hashlib.sha256(f"{pod['metadata']['uid']}/{spec['name']}/{restart_count}".encode()).hexdigest()
    status = {
        "name": spec["name"],
        "image": spec["image"],
        "imageID": f"{spec['image']}@sha256:{hashlib.sha256(spec['image'].encode()).hexdigest()}",
        "restartCount": restart_count,
        "lastState": {},
        "started": False,
        "ready": False,
    }
    if not sandbox.is_created:
        return status | {"imageID": "", "state": {"waiting": {"reason": "ContainerCreating"}}}
    status["containerID"] = f"containerd://{container_id}"
    if container is None:
        times = dict.fromkeys(["startedAt", "finishedAt"], format_timestamp(sandbox.started_s))
        return status | {"ready": True, "state": {"terminated": {"exitCode": 0, "reason": "Completed", **times}}}
    status["resources"] = container.actuated
    if requests := container.allocated.get("requests"):
        status["allocatedResources"] = requests
    # The kubelet reports no back-off for the first exit.
    if sandbox.terminal_status or (container.is_backing_off and not restart_count):
        return status | {"state": {"terminated": container.last_exit}}
    if container.last_exit:
        status["lastState"] = {"terminated": container.last_exit}
    if container.is_backing_off:
        return status | {"state": {"waiting": {"reason": "CrashLoopBackOff"}}}
    is_ready = passes_probes and now_s >= container.ready_s
    return status | {
        "started": True,
        "ready": is_ready,
        "state": {"running": {"startedAt": format_timestamp(container.started_s)}},
    }
