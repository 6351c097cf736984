"""Builders of API-shaped dicts. Keyword arguments in camelCase are copied into the spec unchanged."""

ZONE = "topology.kubernetes.io/zone"
HOSTNAME = "kubernetes.io/hostname"
IMAGE = "registry.invalid/web:1"


def _drop_none_values(**fields):
    return {key: value for key, value in fields.items() if value is not None}


def _build_object(version, kind, name, namespace=None, labels=None, annotations=None, **body):
    metadata = _drop_none_values(name=name, namespace=namespace, labels=labels, annotations=annotations)
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def build_namespace(name, *, labels=None, annotations=None):
    return _build_object("v1", "Namespace", name, None, labels, annotations)


def build_node(name, zone="zone-a", *, cpu="4", memory="16Gi", pods="110", labels=None, **spec):
    capacity = {"cpu": cpu, "memory": memory, "pods": pods, "ephemeral-storage": "100Gi"}
    labels = {HOSTNAME: name, "kubernetes.io/os": "linux"} | ({ZONE: zone} if zone else {}) | (labels or {})
    return _build_object(
        "v1", "Node", name, None, labels, spec=spec, status={"capacity": capacity, "allocatable": dict(capacity)}
    )


def build_container(name="app", *, cpu="100m", memory="128Mi", limits=None, image=IMAGE, **fields):
    resources = _drop_none_values(requests=_drop_none_values(cpu=cpu, memory=memory) or None, limits=limits)
    return {"name": name, "image": image, "resources": resources, **fields}


def build_sidecar(name="sidecar", **options):
    """Return a native sidecar, for `initContainers`."""
    return build_container(name, restartPolicy="Always", **options)


def build_spread_constraint(app="web", key=ZONE, *, is_hard=True, max_skew=1, **fields):
    return {
        "topologyKey": key,
        "maxSkew": max_skew,
        "whenUnsatisfiable": "DoNotSchedule" if is_hard else "ScheduleAnyway",
        "labelSelector": {"matchLabels": {"app": app}},
        **fields,
    }


def build_pod_spec(*, cpu="100m", memory="128Mi", limits=None, constraints=None, **fields):
    containers = [build_container(cpu=cpu, memory=memory, limits=limits)]
    return _drop_none_values(containers=containers, topologySpreadConstraints=constraints) | fields


def build_pod(name, namespace="default", *, labels=None, annotations=None, **options):
    return _build_object("v1", "Pod", name, namespace, labels, annotations, spec=build_pod_spec(**options))


def _build_workload(version, kind, name, namespace, fields, *, labels=None, annotations=None, spec=None, **options):
    """Apply `labels`, `annotations` and `options` to the pod template, and merge `spec` into the workload's spec."""
    labels = labels or {"app": name}
    template = {
        "metadata": _drop_none_values(labels=dict(labels), annotations=annotations),
        "spec": build_pod_spec(**options),
    }
    selector = {} if kind == "Job" else {"selector": {"matchLabels": dict(labels)}}
    return _build_object(
        version, kind, name, namespace, spec={**selector, "template": template, **fields, **(spec or {})}
    )


def build_deployment(name="web", namespace="default", *, replicas=1, **options):
    return _build_workload("apps/v1", "Deployment", name, namespace, {"replicas": replicas}, **options)


def build_stateful_set(name="web", namespace="default", *, replicas=1, **options):
    fields = {"replicas": replicas, "podManagementPolicy": "Parallel"}
    return _build_workload("apps/v1", "StatefulSet", name, namespace, fields, **options)


def build_daemon_set(name="agent", namespace="default", **options):
    return _build_workload("apps/v1", "DaemonSet", name, namespace, {}, **options)


def build_job(name="batch", namespace="default", **options):
    return _build_workload("batch/v1", "Job", name, namespace, {}, restartPolicy="Never", **options)


def build_cron_job(name="batch", namespace="default", *, schedule="* * * * *", **options):
    spec = {"schedule": schedule, "jobTemplate": {"spec": build_job(name, namespace, **options)["spec"]}}
    return _build_object("batch/v1", "CronJob", name, namespace, spec=spec)


def build_pdb(app="web", namespace="default", *, name=None, **spec):
    spec = {"selector": {"matchLabels": {"app": app}}, **spec}
    return _build_object("policy/v1", "PodDisruptionBudget", name or app, namespace, spec=spec)


def _build_target_ref(kind, name):
    return {"apiVersion": "batch/v1" if kind.endswith("Job") else "apps/v1", "kind": kind, "name": name}


def build_vpa(
    target="web", namespace="default", *, mode="Recreate", kind="Deployment", name=None, policies=None, **spec
):
    spec = (
        _drop_none_values(
            targetRef=_build_target_ref(kind, target), resourcePolicy=policies and {"containerPolicies": policies}
        )
        | spec
    )
    spec["updatePolicy"] = {"updateMode": mode} | spec.get("updatePolicy", {})
    return _build_object("autoscaling.k8s.io/v1", "VerticalPodAutoscaler", name or target, namespace, spec=spec)


def build_hpa(target="web", namespace="default", *, resource="cpu", utilization=70, kind="Deployment", **spec):
    resource_metric = {"name": resource, "target": {"type": "Utilization", "averageUtilization": utilization}}
    defaults = {
        "scaleTargetRef": _build_target_ref(kind, target),
        "maxReplicas": 10,
        "metrics": [{"type": "Resource", "resource": resource_metric}],
    }
    return _build_object("autoscaling/v2", "HorizontalPodAutoscaler", target, namespace, spec=defaults | spec)


def build_limit_range(namespace="default", *, name="limits", type="Container", **limit):
    return _build_object("v1", "LimitRange", name, namespace, spec={"limits": [{"type": type, **limit}]})


def build_resource_quota(namespace="default", *, hard, name="quota", **spec):
    return _build_object("v1", "ResourceQuota", name, namespace, spec={"hard": hard, **spec})


def build_pvc(name, namespace=None, **spec):
    defaults = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}, "storageClassName": ""}
    return _build_object("v1", "PersistentVolumeClaim", name, namespace, spec=defaults | spec)


def build_zonal_volume(name, zone, *, claim_name, namespace):
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Gi"},
        "csi": {"driver": "disk.invalid", "volumeHandle": name},
        "claimRef": {"name": claim_name, "namespace": namespace},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [build_zone_selector_term(zone)]}},
    }
    return _build_object("v1", "PersistentVolume", name, spec=spec)


def build_zone_selector_term(*zones):
    return {"matchExpressions": [{"key": ZONE, "operator": "In", "values": list(zones)}]}


def build_descheduler_policy(*, evictor=None, spread_args=None, **limits):
    """Return a `descheduler/v1alpha2` policy for hard and soft constraints, with the default protections."""
    plugin = "RemovePodsViolatingTopologySpreadConstraint"
    configs = [
        {"name": "DefaultEvictor", "args": evictor or {}},
        {"name": plugin, "args": {"constraints": ["DoNotSchedule", "ScheduleAnyway"]} | (spread_args or {})},
    ]
    profile = {"name": "spread", "pluginConfig": configs, "plugins": {"balance": {"enabled": [plugin]}}}
    return {"apiVersion": "descheduler/v1alpha2", "kind": "DeschedulerPolicy", "profiles": [profile], **limits}


def build_widget_crd(kind="Widget", group="example.com"):
    """Return a CRD with a `/scale` subresource, whose field names differ from those of every built-in kind."""
    open_schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    scale = {
        "specReplicasPath": ".spec.size",
        "statusReplicasPath": ".status.size",
        "labelSelectorPath": ".status.pods",
    }
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": open_schema}}
    plural = f"{kind.lower()}s"
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [version | {"subresources": {"scale": scale}}],
    }
    return _build_object("apiextensions.k8s.io/v1", "CustomResourceDefinition", f"{plural}.{group}", spec=spec)


def build_secret(name, namespace, data):
    return _build_object("v1", "Secret", name, namespace, stringData=data)


def build_memory_cap_policy(namespace, maximum):
    """Return a ValidatingAdmissionPolicy and its binding, which deny memory requests and limits above `maximum`."""
    version, name = "admissionregistration.k8s.io/v1", f"memory-cap-{namespace}"
    quantities = (f"quantity(c.resources.?{field}.memory.orValue('0'))" for field in ("requests", "limits"))
    expressions = (
        f"object.spec.containers.all(c, !{quantity}.isGreaterThan(quantity('{maximum}')))" for quantity in quantities
    )
    validations = [
        {"expression": expression, "message": f"memory is capped at {maximum}"} for expression in expressions
    ]
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": validations}
    scope = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}}
    binding = {"policyName": name, "validationActions": ["Deny"], "matchResources": scope}
    return [
        _build_object(version, "ValidatingAdmissionPolicy", name, spec=policy),
        _build_object(version, "ValidatingAdmissionPolicyBinding", name, spec=binding),
    ]
