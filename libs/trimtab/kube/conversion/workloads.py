"""Conversion of the kinds that own pods."""

from contextlib import suppress

from msgspec import Raw, field
from msgspec.structs import asdict, replace

from trimtab.api.objects import Labels, Selector, Workload, get_base_kind
from trimtab.cluster.pdb import resolve_int_or_percent
from trimtab.cluster.selectors import parse_selector
from trimtab.kube.conversion.common import (
    EMPTY_JSON_OBJECT,
    NO_LABELS,
    ApiCondition,
    ApiStruct,
    LabelSelector,
    ObjectMeta,
    RawObject,
    convert_label_selector,
    convert_owner,
    convert_requirements,
    decode_json_as,
    sanitize_message,
)
from trimtab.kube.conversion.pod_spec import ApiPodSpec, convert_pod_spec
from trimtab.kube.kinds import API_RESOURCES

_DEFAULT_PROGRESS_DEADLINE_S = 600


class _PodTemplate(ApiStruct):
    metadata: ObjectMeta = field(default_factory=ObjectMeta)
    spec: ApiPodSpec | None = None


class _UpdateStrategy(ApiStruct):
    type: str = ""


class _RollingUpdate(ApiStruct):
    max_surge: int | str = "25%"


class _DeploymentStrategy(ApiStruct):
    type: str = "RollingUpdate"
    rolling_update: _RollingUpdate = field(default_factory=_RollingUpdate)


class _DeploymentSpec(ApiStruct):
    strategy: _DeploymentStrategy = field(default_factory=_DeploymentStrategy)


class _WorkloadSpec(ApiStruct):
    replicas: int = 1
    selector: LabelSelector | None = None
    template: _PodTemplate | None = None
    min_ready_seconds: int = 0
    pod_management_policy: str = ""
    progress_deadline_seconds: int = 0
    update_strategy: _UpdateStrategy = field(default_factory=_UpdateStrategy)


class _ReplicationControllerSpec(ApiStruct):
    replicas: int = 1
    selector: Labels = {}
    template: _PodTemplate | None = None
    min_ready_seconds: int = 0


class _JobTemplate(ApiStruct):
    spec: _WorkloadSpec


class _CronJobSpec(ApiStruct):
    job_template: _JobTemplate


class _CustomWorkloadSpec(ApiStruct):
    template: _PodTemplate | None = None
    min_ready_seconds: int = 0
    progress_deadline_seconds: int = 0


class _WorkloadStatus(ApiStruct):
    observed_generation: int | str | None = None  # Argo Rollouts writes a string
    replicas: int = 0
    updated_replicas: int | None = None
    current_revision: str = ""
    update_revision: str = ""
    desired_number_scheduled: int = 0
    current_number_scheduled: int = 0
    updated_number_scheduled: int = 0
    current_pod_hash: str = ""
    stable_hash: str = field(default="", name="stableRS")
    conditions: tuple[ApiCondition, ...] = ()

    def get_creation_failure(self) -> str:
        failures = (
            condition
            for condition in self.conditions
            if (condition.type, condition.status) == ("ReplicaFailure", "True")
        )
        return next((sanitize_message(condition.message) for condition in failures), "")


class _Scale(ApiStruct):
    spec: Raw = EMPTY_JSON_OBJECT
    status: Raw = EMPTY_JSON_OBJECT


class _ScaleSpecOrStatus(ApiStruct):
    replicas: int = 0
    selector: str = ""


def convert_workload(kind: str, metadata: ObjectMeta, raw_object: RawObject) -> Workload:
    status = decode_json_as(raw_object.status, _WorkloadStatus)
    selector: Selector | None
    replicas: int | None
    if kind == "ReplicationController":
        controller_spec = decode_json_as(raw_object.spec, _ReplicationControllerSpec)
        spec = _WorkloadSpec(
            controller_spec.replicas,
            LabelSelector(controller_spec.selector),
            controller_spec.template,
            controller_spec.min_ready_seconds,
        )
    elif kind == "CronJob":
        spec = decode_json_as(raw_object.spec, _CronJobSpec).job_template.spec
    else:
        spec = decode_json_as(raw_object.spec, _WorkloadSpec)
    selector = convert_label_selector(spec.selector)
    if not selector and spec.template and kind in ("CronJob", "ReplicationController"):
        selector = convert_requirements((), spec.template.metadata.labels)
    replicas = {"Job": None, "CronJob": None, "DaemonSet": status.desired_number_scheduled}.get(kind, spec.replicas)
    workload = _build_workload(kind, API_RESOURCES[kind].api_version, metadata, spec, status, selector, replicas)
    if kind != "Deployment":
        return workload
    strategy = decode_json_as(raw_object.spec, _DeploymentSpec).strategy
    max_surge = strategy.rolling_update.max_surge if strategy.type == "RollingUpdate" else 0
    return replace(workload, max_surge=resolve_int_or_percent(max_surge, spec.replicas))


def convert_custom_workload(kind: str, metadata: ObjectMeta, raw_object: RawObject, scale: bytes | None) -> Workload:
    """Take the selector and the replicas from `scale`, and other fields only if they follow the conventions."""
    spec, status, selector, replicas = _WorkloadSpec(), _WorkloadStatus(), None, None
    with suppress(ValueError):
        custom_spec = decode_json_as(raw_object.spec, _CustomWorkloadSpec)
        spec = _WorkloadSpec(**asdict(custom_spec))
    with suppress(ValueError):
        status = decode_json_as(raw_object.status, _WorkloadStatus)
    if (base_kind := get_base_kind(kind)) in ("StatefulSet", "DaemonSet"):
        with suppress(ValueError):
            spec = decode_json_as(raw_object.spec, _WorkloadSpec)
            selector = convert_label_selector(spec.selector)
    if base_kind == "DaemonSet":  # It has no scale subresource.
        replicas = status.desired_number_scheduled
    if scale is not None:
        decoded_scale = decode_json_as(scale, _Scale)
        replicas = decode_json_as(decoded_scale.spec, _ScaleSpecOrStatus).replicas
        selector = parse_selector(decode_json_as(decoded_scale.status, _ScaleSpecOrStatus).selector) or None
    return _build_workload(kind, raw_object.api_version, metadata, spec, status, selector, replicas)


def _build_workload(
    kind: str,
    api_version: str,
    metadata: ObjectMeta,
    spec: _WorkloadSpec,
    status: _WorkloadStatus,
    selector: Selector | None,
    replicas: int | None,
) -> Workload:
    template = spec.template or _PodTemplate()
    if template.spec:
        template.spec.extract_pvc_names()
    return Workload(
        **metadata.get_common_fields(),
        workload_kind=kind,
        api_version=api_version,
        owner=convert_owner(metadata.owner_references),
        generation=metadata.generation,
        replicas=replicas,
        selector=selector,
        template=convert_pod_spec(template.spec) if template.spec and template.spec.containers else None,
        template_labels=template.metadata.labels or NO_LABELS,
        template_annotations=template.metadata.get_filtered_annotations(),
        min_ready_s=spec.min_ready_seconds,
        progress_deadline_s=0
        if (deadline_s := spec.progress_deadline_seconds) == _DEFAULT_PROGRESS_DEADLINE_S
        else deadline_s,
        is_ordered_ready=get_base_kind(kind) == "StatefulSet" and spec.pod_management_policy != "Parallel",
        updates_on_delete=spec.update_strategy.type == "OnDelete",
        is_rolling_out=_is_rolling_out(kind, metadata.generation, status),
        terminating=metadata.deletion_timestamp is not None,
        creation_failure=status.get_creation_failure(),
    )


def _is_rolling_out(kind: str, generation: int, status: _WorkloadStatus) -> bool:
    """Return whether pods of an older revision may exist. Replacing a single pod is not a rollout."""
    if status.observed_generation is None:
        return False
    observed_generation = str(status.observed_generation)
    if observed_generation.isdecimal() and int(observed_generation) < generation:
        return True
    has_outdated_replicas = (status.updated_replicas or 0) < status.replicas
    if kind == "Deployment":
        return has_outdated_replicas
    if get_base_kind(kind) == "DaemonSet":
        return status.updated_number_scheduled < status.current_number_scheduled
    if status.current_revision and status.update_revision:
        # A StatefulSet counts a terminating pod as not updated, and under OnDelete may never advance its revision.
        return status.current_revision != status.update_revision and has_outdated_replicas
    if status.current_pod_hash and status.stable_hash:
        return status.current_pod_hash != status.stable_hash
    return status.updated_replicas is not None and has_outdated_replicas
