"""The kinds of API object that Trimtab reads, and where the API serves them."""

from typing import NamedTuple


class ApiResource(NamedTuple):
    name: str  # the kind, as `qualify_kind` returns it
    api_version: str
    plural: str
    namespaced: bool = True  # in Trimtab's records, where a Lease has no namespace
    optional: bool = False  # a cluster need not serve it
    field_selector: str = ""
    may_be_forbidden: bool = False  # the ClusterRole of an earlier release lacks it, so a 403 counts as absent
    label_selector: str = ""

    @property
    def group(self) -> str:
        return get_api_group(self.api_version)

    def build_path(self, namespace: str = "", *segments: str) -> str:
        root = "apis" if self.group else "api"
        scope = ("namespaces", namespace) if namespace else ()
        return "/".join(("", root, self.api_version, *scope, self.plural, *segments))


def get_api_group(api_version: str) -> str:
    return api_version.rpartition("/")[0]


API_RESOURCES = {
    kind.name: kind
    for kind in (
        ApiResource("Node", "v1", "nodes", namespaced=False),
        ApiResource("Namespace", "v1", "namespaces", namespaced=False),
        ApiResource("PersistentVolume", "v1", "persistentvolumes", namespaced=False),
        ApiResource("CSINode", "storage.k8s.io/v1", "csinodes", namespaced=False, optional=True, may_be_forbidden=True),
        ApiResource("PriorityClass", "scheduling.k8s.io/v1", "priorityclasses", namespaced=False),
        ApiResource(
            "Lease",
            "coordination.k8s.io/v1",
            "leases",
            namespaced=False,
            field_selector="metadata.namespace!=kube-node-lease",
        ),
        ApiResource("Deployment", "apps/v1", "deployments"),
        ApiResource("ReplicaSet", "apps/v1", "replicasets"),
        ApiResource("StatefulSet", "apps/v1", "statefulsets"),
        ApiResource("DaemonSet", "apps/v1", "daemonsets"),
        ApiResource("ReplicationController", "v1", "replicationcontrollers"),
        ApiResource("CronJob", "batch/v1", "cronjobs"),
        ApiResource("Job", "batch/v1", "jobs"),
        ApiResource("PodDisruptionBudget", "policy/v1", "poddisruptionbudgets"),
        ApiResource("HorizontalPodAutoscaler", "autoscaling/v2", "horizontalpodautoscalers"),
        ApiResource("VerticalPodAutoscaler", "autoscaling.k8s.io/v1", "verticalpodautoscalers", optional=True),
        ApiResource(
            "VerticalPodAutoscalerCheckpoint",
            "autoscaling.k8s.io/v1",
            "verticalpodautoscalercheckpoints",
            optional=True,
        ),
        ApiResource("Service", "v1", "services"),
        ApiResource("LimitRange", "v1", "limitranges"),
        ApiResource("ResourceQuota", "v1", "resourcequotas"),
        ApiResource("PersistentVolumeClaim", "v1", "persistentvolumeclaims"),
        ApiResource("Pod", "v1", "pods"),
    )
}
POD_METRICS = ApiResource("PodMetrics", "metrics.k8s.io/v1beta1", "pods", optional=True)


def qualify_kind(kind: str, api_version: str) -> str:
    """Return the stored form of `kind`: `Kind.group` for a custom kind with the name of a built-in one, else `kind`.

    The group of a custom kind always contains a dot. Any other `api_version`, such as a missing or an outdated one,
    refers to the built-in kind.
    """
    group, built_in = api_version.partition("/")[0], API_RESOURCES.get(kind)
    return f"{kind}.{group}" if built_in and "." in group and group != built_in.group else kind
