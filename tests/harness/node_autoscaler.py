"""A stand-in for Karpenter or Cluster Autoscaler. It shares no code with the product."""

import contextlib
import itertools
import threading
import time

from tests.harness.api import CONNECTION_ERRORS, HarnessApiError, get_condition
from tests.harness.objects import ZONE, build_node
from trimtab.units import parse_quantity

_SCAN_INTERVAL_S = 0.2
# A pod that is still Pending this long after its node was created gets another one.
_RETRY_INTERVAL_S = 20.0
_NODE_NUMBERS = itertools.count(1)


class FakeNodeAutoscaler:
    """Adds one node for each unschedulable pod, in the first zone that its selector and required affinity allow.

    Like the real ones, it ignores preferred affinity, and adds no node that is too small for the pod.

    Example:
        with FakeNodeAutoscaler(cluster, namespace="shop", cpu="8", labels={"pool": "web"}) as autoscaler:
            autoscaler.set_stock_out("zone-c")

    zones              where nodes can be created
    namespace          serve only its pods, so that tests can share a control plane
    delay_s            how long a pod must have been unschedulable before its node is created
    node_options       passed to `build_node`
    created_nodes      the names of the nodes that it has created, in order
    stock_out_pods     the names of the pods that got no node because of a stock-out
    """

    def __init__(self, cluster, zones=("zone-a", "zone-b", "zone-c"), *, namespace=None, delay_s=0.0, **node_options):
        self._api, self._zones, self._namespace = cluster.api, tuple(zones), namespace
        self._node_options = node_options
        self.delay_s = delay_s
        self.created_nodes = []
        self.stock_out_pods = set()
        self._stock_out_zones = frozenset()
        self._due_times_s = {}  # By pod UID.
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_scan_loop, daemon=True, name="node-autoscaler")

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self._thread.join()

    def set_stock_out(self, *zones):
        """Create no node in `zones`, or in any zone if none is given."""
        self._stock_out_zones = frozenset(zones or self._zones)

    def clear_stock_out(self):
        self._stock_out_zones = frozenset()

    def _run_scan_loop(self):
        scope = f"/namespaces/{self._namespace}" if self._namespace else ""
        while not self._stop_event.wait(_SCAN_INTERVAL_S):
            with contextlib.suppress(HarnessApiError, *CONNECTION_ERRORS):
                for pod in self._api.request("GET", f"/api/v1{scope}/pods?fieldSelector=spec.nodeName%3D")["items"]:
                    is_unschedulable = get_condition(pod, "PodScheduled").get("reason") == "Unschedulable"
                    if is_unschedulable and "deletionTimestamp" not in pod["metadata"]:
                        self._provision_node(pod)

    def _provision_node(self, pod):
        uid, now_s = pod["metadata"]["uid"], time.monotonic()
        if now_s < self._due_times_s.setdefault(uid, now_s + self.delay_s):
            return
        nodes = (build_node(f"auto-{zone}-{next(_NODE_NUMBERS)}", zone, **self._node_options) for zone in self._zones)
        suitable_nodes = [node for node in nodes if _match_node(pod["spec"], node)]
        for node in suitable_nodes:
            if node["metadata"]["labels"][ZONE] not in self._stock_out_zones:
                self._api.create(node)
                self.created_nodes.append(node["metadata"]["name"])
                self._due_times_s[uid] = now_s + _RETRY_INTERVAL_S
                return
        if suitable_nodes:
            self.stock_out_pods.add(pod["metadata"]["name"])


def _match_node(spec, node):
    labels = node["metadata"]["labels"]
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    return (
        spec.get("nodeSelector", {}).items() <= labels.items()
        and (required is None or any(_match_term(term, labels) for term in required["nodeSelectorTerms"]))
        and all(
            sum(parse_quantity(each["resources"].get("requests", {}).get(resource, "0")) for each in spec["containers"])
            <= parse_quantity(node["status"]["allocatable"][resource])
            for resource in ("cpu", "memory")
        )
    )


def _match_term(term, labels):
    """An empty term matches no node, and one with `matchFields` names an existing node."""
    expressions = term.get("matchExpressions")
    return expressions and not term.get("matchFields") and all(_match_expression(each, labels) for each in expressions)


def _match_expression(expression, labels):
    value, values = labels.get(expression["key"]), expression.get("values", ())
    if expression["operator"] in ("Gt", "Lt"):
        sign = 1 if expression["operator"] == "Gt" else -1
        return value is not None and value.isdigit() and sign * (int(value) - int(values[0])) > 0
    results = {"In": value in values, "NotIn": value not in values, "Exists": value is not None}
    return results.get(expression["operator"], value is None)
