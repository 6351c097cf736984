"""A fake of every node's kubelet. It runs no containers, and only reports status."""

import contextlib
import dataclasses
import threading
import time
from collections import defaultdict

from tests.harness.api import CONNECTION_ERRORS, HarnessApiError, get_condition, is_ready
from tests.harness.objects import ZONE
from tests.harness.pod_status import (
    build_node_conditions,
    build_pod_status,
    build_sandbox,
    compute_pod_memory_limit,
    format_timestamp,
    get_long_running_containers,
    get_workload_name,
)
from tests.harness.waiting import wait_until
from trimtab.units import parse_quantity

LEASE_RENEWAL_S = 60
FIRST_RESTART_DELAY_S = 0.1
RESIZE_ERROR_MESSAGE = (
    "cannot decrease memory limits: [attempting to set pod memory limit (0) below current usage (0), "
    'attempting to set container "app" memory limit (0) below current usage (0)]'
)


@dataclasses.dataclass(frozen=True)
class PodBehaviour:
    is_ready: bool = True
    """False keeps the pods running but failing their readiness probe."""
    ready_delay_s: float = 0.0
    stop_delay_s: float = 0.0
    """How long a deleted pod stays Terminating."""
    age_s: float = 0.0
    """How far the start time of new pods is backdated."""
    required_memory: str | None = None
    """The first container is OOM-killed repeatedly while its limit (else its request) or the pod's is below this."""
    is_crashing: bool = False
    """The first container exits with an error repeatedly."""
    back_off_s: float = 2.0
    resize_state: str | None = None
    """Forces resizes to Deferred, Infeasible, InProgress or Error. By default the node's free capacity decides."""
    resize_delay_s: float = 0.0


class FakeKubelet:
    def __init__(self, api, ready_delay_s=0.0):
        self._api = api
        self.default_behaviour = PodBehaviour(ready_delay_s=ready_delay_s)
        self._behaviours = defaultdict(dict)
        self._objects = {"Node": {}, "Pod": {}}
        self._sandboxes = {}
        self._failed_nodes = set()
        self._memory_pressure_nodes = set()
        self._sync_times_s = {}
        self._condition = threading.Condition()
        self._is_closed = False

    def __enter__(self):
        self.version = self._api.request("GET", "/version")["gitVersion"]
        for target, arguments in [
            (self._watch_objects, ["Node"]),
            (self._watch_objects, ["Pod"]),
            (self._run_sync_loop, []),
        ]:
            threading.Thread(target=target, args=arguments, daemon=True, name="kubelet").start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        with self._condition:
            self._is_closed = True
            self._condition.notify()

    def set_behaviour(self, namespace, name=None, **behaviour):
        """Update the `PodBehaviour` of current and future pods in `namespace`, or only of workload or pod `name`."""
        with self._condition:
            # Raise on an unknown field here, not on the sync thread.
            dataclasses.replace(self.default_behaviour, **behaviour)
            self._behaviours[namespace, name].update(behaviour)
            self._enqueue_pods(lambda pod: pod["metadata"]["namespace"] == namespace)

    def inject_oom_kill(self, namespace, pod, container=None):
        """OOM-kill `container` (by default the first) once. It restarts immediately."""
        with self._edit_running_pod(namespace, pod) as (running_pod, sandbox):
            target_container = sandbox.containers[container or running_pod["spec"]["containers"][0]["name"]]
            target_container.terminate(time.time(), "OOMKilled", 137)
            target_container.restart(time.time(), self._get_behaviour(running_pod).ready_delay_s)

    def evict_for_memory(self, namespace, pod, usage="1Gi"):
        """Simulate a node-pressure eviction: `pod` becomes Failed, and an Event reports the container's `usage`."""
        with self._edit_running_pod(namespace, pod) as (running_pod, sandbox):
            container = running_pod["spec"]["containers"][0]
            request = container.get("resources", {}).get("requests", {}).get("memory", "0")
            message = (
                "The node was low on resource: memory. Threshold quantity: 100Mi, available: 50Mi. "
                f"Container {container['name']} was using {usage}, request is {request}, "
                "has larger consumption of memory. "
            )
            _terminate_pod(sandbox, "Error", 137, phase="Failed", reason="Evicted", message=message)
        self._api.create(_build_eviction_event(running_pod, message, usage))

    def complete_pod(self, namespace, pod):
        """Make every container of `pod` exit with 0, so that it is Succeeded."""
        with self._edit_running_pod(namespace, pod) as (_, sandbox):
            _terminate_pod(sandbox, "Completed", 0, phase="Succeeded")

    def set_memory_pressure(self, node, has_pressure=True):
        with self._condition:
            (self._memory_pressure_nodes.add if has_pressure else self._memory_pressure_nodes.discard)(node)
            self._enqueue_key("Node", node)

    def fail_nodes(self, names, *, delete_pods=True):
        """Make nodes NotReady. `delete_pods` deletes their pods immediately, not after the usual five minutes."""
        self._set_node_readiness(names, is_up=False)
        for pod in self._api.list("Pod") if delete_pods else []:
            if pod["spec"].get("nodeName") in names:
                self._api.delete("Pod", pod["metadata"]["name"], pod["metadata"]["namespace"], gracePeriodSeconds=0)

    def recover_nodes(self, names):
        self._set_node_readiness(names, is_up=True)

    def fail_zone(self, zone, labels=None, *, delete_pods=True):
        self.fail_nodes(self._list_zone_node_names(zone, labels), delete_pods=delete_pods)

    def recover_zone(self, zone, labels=None):
        self.recover_nodes(self._list_zone_node_names(zone, labels))

    def wait_for_nodes(self, names, *, is_up=True):
        """Wait until both the Ready condition and the node controller's taint of each node match `is_up`."""

        def has_expected_state(node):
            taints = [
                taint for taint in node["spec"].get("taints", []) if taint["key"] == "node.kubernetes.io/not-ready"
            ]
            return is_ready(node) == is_up and bool(taints) != is_up

        wait_until(
            lambda: (
                set(names) <= {node["metadata"]["name"] for node in self._api.list("Node") if has_expected_state(node)}
            ),
            120,
        )

    def list_running_pods(self):
        with self._condition:
            return [
                pod
                for pod in self._objects["Pod"].values()
                if pod["status"]["phase"] == "Running" and pod["spec"].get("nodeName") not in self._failed_nodes
            ]

    def _list_zone_node_names(self, zone, labels):
        selector = ",".join(filter(None, [f"{ZONE}={zone}", labels]))
        names = [node["metadata"]["name"] for node in self._api.list("Node", labels=selector)]
        assert names, f"no node matches the selector {selector!r}"
        return names

    def _set_node_readiness(self, names, is_up):
        with self._condition:
            (self._failed_nodes.difference_update if is_up else self._failed_nodes.update)(names)
            for name in names:
                self._enqueue_key("Node", name)
            self._enqueue_pods(lambda pod: pod["spec"].get("nodeName") in names)
        self.wait_for_nodes(names, is_up=is_up)

    @contextlib.contextmanager
    def _edit_running_pod(self, namespace, name):
        uid = self._api.get("Pod", name, namespace)["metadata"]["uid"]
        wait_until(lambda: uid in self._sandboxes, description=f"{namespace}/{name} is running")
        with self._condition:
            yield self._objects["Pod"][uid], self._sandboxes[uid]
            self._enqueue_key("Pod", uid)

    def _get_behaviour(self, pod):
        fields = {}
        for name in (None, get_workload_name(pod), pod["metadata"]["name"]):
            fields |= self._behaviours.get((pod["metadata"]["namespace"], name), {})
        return dataclasses.replace(self.default_behaviour, **fields)

    def _enqueue_key(self, kind, key, sync_time_s=0.0):
        self._sync_times_s[kind, key] = min(sync_time_s, self._sync_times_s.get((kind, key), sync_time_s))
        self._condition.notify()

    def _enqueue_pods(self, predicate):
        for uid, pod in self._objects["Pod"].items():
            if predicate(pod):
                self._enqueue_key("Pod", uid)

    def _watch_objects(self, kind):
        while not self._is_closed:
            with contextlib.suppress(HarnessApiError, *CONNECTION_ERRORS):
                listed_keys = {_get_object_key(kind, item) for item in self._api.list(kind)}
                for key in self._objects[kind].keys() - listed_keys:
                    self._update_cache(kind, key, None)
                for event_type, item in self._api.watch(kind, timeout_s=3600):
                    if event_type == "ERROR":
                        break
                    self._update_cache(kind, _get_object_key(kind, item), None if event_type == "DELETED" else item)
            time.sleep(0.2)

    def _update_cache(self, kind, key, item):
        with self._condition:
            if item:
                if kind == "Node" and key not in self._objects[kind]:
                    self._enqueue_key("Lease", key)
                self._objects[kind][key] = item
                self._enqueue_key(kind, key)
                return
            self._objects[kind].pop(key, None)
            if self._sandboxes.pop(key, None):
                self._enqueue_pods(lambda pod: get_condition(pod, "PodResizePending"))

    def _run_sync_loop(self):
        """Run each handler under the lock, and its API write outside it, so that a slow API server blocks no test."""
        handlers = {"Node": self._sync_node, "Lease": self._renew_lease, "Pod": self._sync_pod}
        while not self._is_closed:
            for kind, key in self._pop_ready_keys():
                with self._condition:
                    item = self._objects["Pod" if kind == "Pod" else "Node"].get(key)
                    send_write = item and handlers[kind](item, time.time())
                try:
                    if send_write and not self._is_closed:
                        send_write()
                except (HarnessApiError, *CONNECTION_ERRORS):
                    with self._condition:
                        self._enqueue_key(kind, key, time.time() + 0.5)

    def _pop_ready_keys(self):
        with self._condition:
            if not self._is_closed:
                self._condition.wait(
                    max(0, min(self._sync_times_s.values()) - time.time()) if self._sync_times_s else None
                )
            now_s = time.time()
            ready_keys = [entry for entry, sync_time_s in self._sync_times_s.items() if sync_time_s <= now_s]
            for entry in ready_keys:
                del self._sync_times_s[entry]
            return ready_keys

    def _sync_node(self, node, now_s):
        name = node["metadata"]["name"]
        desired_conditions = build_node_conditions(
            now_s, name not in self._failed_nodes, name in self._memory_pressure_nodes
        )
        if changed_conditions := [
            condition
            for condition in desired_conditions
            if get_condition(node, condition["type"]).get("status") != condition["status"]
        ]:
            node_info = {"kubeletVersion": self.version}
            patch = {"status": {"conditions": changed_conditions, "nodeInfo": node_info}}
            return lambda: self._api.patch("Node", name, None, patch, subresource="status", strategic=True)
        return None

    def _renew_lease(self, node, now_s):
        name = node["metadata"]["name"]
        self._enqueue_key("Lease", name, now_s + LEASE_RENEWAL_S)
        spec = {
            "holderIdentity": name,
            "leaseDurationSeconds": 3600,
            "renewTime": format_timestamp(now_s)[:-1] + ".000000Z",
        }
        lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": name}, "spec": spec}
        url = f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{name}?fieldManager=kubelet"
        return lambda: self._api.request("PATCH", url, lease, "application/apply-patch+yaml")

    def _sync_pod(self, pod, now_s):
        metadata, node = pod["metadata"], pod["spec"].get("nodeName")
        if node is None or node in self._failed_nodes:
            return None
        uid, behaviour = metadata["uid"], self._get_behaviour(pod)
        if uid not in self._sandboxes:
            self._sandboxes[uid] = build_sandbox(pod, now_s - behaviour.age_s, now_s + behaviour.ready_delay_s)
        sandbox = self._sandboxes[uid]
        if "deletionTimestamp" in metadata:
            sandbox.stop_due_s = sandbox.stop_due_s or now_s + behaviour.stop_delay_s
            if now_s >= sandbox.stop_due_s:
                options = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
                return lambda: self._api.delete("Pod", metadata["name"], metadata["namespace"], **options)
        elif sandbox.is_created and not sandbox.terminal_status:
            self._sync_resize(pod, sandbox, behaviour, now_s)
            _sync_crash_loop(pod, sandbox, behaviour, now_s)
        timers = [sandbox.stop_due_s, sandbox.resize_due_s, sandbox.restart_due_s]
        for sync_time_s in timers + [container.ready_s for container in sandbox.containers.values()]:
            if sync_time_s and sync_time_s > now_s:
                self._enqueue_key("Pod", uid, sync_time_s)
        status = build_pod_status(pod, sandbox, now_s, behaviour.is_ready)
        if status == pod["status"]:
            return None
        return lambda: self._api.replace(pod | {"status": status}, "status")

    def _sync_resize(self, pod, sandbox, behaviour, now_s):
        specs = {spec["name"]: spec for spec in get_long_running_containers(pod)}
        desired_resources = {name: spec.get("resources", {}) for name, spec in specs.items()}
        base_condition = {"status": "True"}
        sandbox.resize_conditions = {}
        if any(container.allocated != desired_resources[name] for name, container in sandbox.containers.items()):
            if refusal := self._check_resize(pod, desired_resources, behaviour):
                sandbox.resize_conditions["PodResizePending"] = base_condition | refusal
            else:
                for name, container in sandbox.containers.items():
                    container.allocated = desired_resources[name]
                sandbox.resize_due_s = now_s + behaviour.resize_delay_s
                self._enqueue_pods(lambda other_pod: get_condition(other_pod, "PodResizePending"))
        unactuated_containers = {
            name: container
            for name, container in sandbox.containers.items()
            if container.actuated != container.allocated
        }
        if unactuated_containers and behaviour.resize_state == "Error":
            failure = {"reason": "Error", "message": RESIZE_ERROR_MESSAGE}
            sandbox.resize_conditions["PodResizeInProgress"] = base_condition | failure
        elif unactuated_containers and (behaviour.resize_state == "InProgress" or now_s < sandbox.resize_due_s):
            sandbox.resize_conditions["PodResizeInProgress"] = base_condition
        else:
            for name, container in unactuated_containers.items():
                # A resize resets a back-off, but only that of a running container updates the pod's cgroup.
                if container.is_backing_off:
                    sandbox.restart_due_s = now_s
                else:
                    sandbox.memory_limit_bytes = compute_pod_memory_limit(pod)
                if _requires_restart(specs[name], container) and not container.is_backing_off:
                    container.terminate(now_s, "Completed", 0)
                    container.restart(now_s, behaviour.ready_delay_s)
                container.actuated = container.allocated

    def _check_resize(self, pod, desired_resources, behaviour):
        if behaviour.resize_state in ("Deferred", "Infeasible"):
            return _build_resize_refusal(behaviour.resize_state)
        node = self._objects["Node"][pod["spec"]["nodeName"]]
        other_allocations = [
            container.allocated
            for uid, sandbox in self._sandboxes.items()
            if uid != pod["metadata"]["uid"] and not sandbox.terminal_status
            if self._objects["Pod"][uid]["spec"]["nodeName"] == node["metadata"]["name"]
            for container in sandbox.containers.values()
        ]
        for reason, allocations in [("Infeasible", []), ("Deferred", other_allocations)]:
            for resource, scale in [("memory", 1), ("cpu", 1000)]:
                requested, used = (
                    int(scale * sum(parse_quantity(each.get("requests", {}).get(resource, "0")) for each in group))
                    for group in (desired_resources.values(), allocations)
                )
                capacity = int(scale * parse_quantity(node["status"]["allocatable"][resource]))
                if requested + used > capacity:
                    return _build_resize_refusal(reason, resource, requested, used, capacity)
        return None


def _build_resize_refusal(reason, resource="cpu", requested=0, used=0, capacity=0):
    details = {
        "Infeasible": f"capacity: {resource}, requested: {requested}",
        "Deferred": f"resource: {resource}, requested: {requested}, used: {used}",
    }
    return {"reason": reason, "message": f"Node didn't have enough {details[reason]}, capacity: {capacity}"}


def _get_object_key(kind, item):
    return item["metadata"]["uid" if kind == "Pod" else "name"]


def _requires_restart(spec, container):
    return any(
        container.actuated.get(field, {}).get(policy["resourceName"])
        != container.allocated.get(field, {}).get(policy["resourceName"])
        for policy in spec.get("resizePolicy", [])
        if policy["restartPolicy"] == "RestartContainer"
        for field in ("requests", "limits")
    )


def _sync_crash_loop(pod, sandbox, behaviour, now_s):
    container = sandbox.containers[pod["spec"]["containers"][0]["name"]]
    if container.is_backing_off:
        if now_s < sandbox.restart_due_s:
            return
        container.restart(now_s, behaviour.ready_delay_s)
    memory = (container.actuated.get("requests", {}) | container.actuated.get("limits", {})).get("memory")
    is_out_of_memory = (
        behaviour.required_memory
        and memory
        and min(parse_quantity(memory), sandbox.memory_limit_bytes) < parse_quantity(behaviour.required_memory)
    )
    if is_out_of_memory or behaviour.is_crashing:
        container.terminate(now_s, *(("OOMKilled", 137) if is_out_of_memory else ("Error", 1)))
        container.is_backing_off = True
        sandbox.restart_due_s = now_s + (behaviour.back_off_s if container.restart_count else FIRST_RESTART_DELAY_S)


def _terminate_pod(sandbox, exit_reason, exit_code, **terminal_status):
    sandbox.terminal_status = terminal_status
    for container in sandbox.containers.values():
        container.terminate(time.time(), exit_reason, exit_code)


def _build_eviction_event(pod, message, usage):
    identity = {key: pod["metadata"][key] for key in ("name", "namespace", "uid")}
    annotations = {
        "offending_containers": pod["spec"]["containers"][0]["name"],
        "offending_containers_usage": usage,
        "starved_resource": "memory",
    }
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {
            "generateName": identity["name"] + ".",
            "namespace": identity["namespace"],
            "annotations": annotations,
        },
        "involvedObject": {"apiVersion": "v1", "kind": "Pod", **identity},
        "type": "Warning",
        "reason": "Evicted",
        "message": message,
        "source": {"component": "kubelet", "host": pod["spec"]["nodeName"]},
        "firstTimestamp": format_timestamp(time.time()),
        "lastTimestamp": format_timestamp(time.time()),
        "count": 1,
    }
