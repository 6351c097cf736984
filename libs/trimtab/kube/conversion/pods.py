"""Conversion of pods."""

import re
from datetime import datetime
from sys import intern
from typing import Literal

from msgspec.structs import replace

from trimtab.api.annotations import RELEASED, REQUIRED_DOMAINS
from trimtab.api.objects import (
    Container,
    ContainerState,
    ContainerStatus,
    Pod,
    PodCondition,
    PodSpec,
    Resources,
    StatusDetails,
)
from trimtab.cluster.release import decode_release_marker
from trimtab.cluster.required_domains import remove_required_domains
from trimtab.kube.conversion.common import (
    ApiCondition,
    ApiStruct,
    ObjectMeta,
    Quantities,
    RawObject,
    convert_owner,
    convert_quantity,
    convert_resources,
    convert_timestamp_s,
    decode_json_as,
    sanitize_message,
)
from trimtab.kube.conversion.oom_kills import (
    PodContext,
    TerminatedState,
    WaitingState,
    is_low_limit_start_error,
    is_oom_kill,
    is_sandbox_limit_too_low,
)
from trimtab.kube.conversion.pod_spec import ApiPodSpec, ResourceRequirements, convert_pod_spec

ResizeState = Literal["", "Deferred", "Infeasible", "InProgress", "Error"]

# Before Kubernetes 1.33 the resize state was in `status.resize`, not in conditions.
_LEGACY_RESIZE_STATES: dict[str, ResizeState] = {
    "Proposed": "InProgress",
    "InProgress": "InProgress",
    "Deferred": "Deferred",
    "Infeasible": "Infeasible",
}
_MEMORY_PRESSURE_MESSAGE = "The node was low on resource: memory"
_CONTAINER_USAGE_PATTERN = re.compile(r"Container (\S+) was using ([0-9]{1,20}(?:[KMGT]i|[kMGT])?),")


class _ContainerState(ApiStruct):
    waiting: WaitingState | None = None
    terminated: TerminatedState | None = None


class _ApiContainerStatus(ApiStruct):
    name: str
    restart_count: int = 0
    state: _ContainerState | None = None
    last_state: _ContainerState | None = None
    allocated_resources: Quantities | None = None
    resources: ResourceRequirements | None = None


class _PodStatus(ApiStruct):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    nominated_node_name: str = ""
    start_time: datetime | None = None
    resize: str = ""
    extended_resource_claim_status: ApiStruct | None = None  # set if DRA serves one of its extended resources
    conditions: tuple[ApiCondition, ...] = ()
    container_statuses: tuple[_ApiContainerStatus, ...] = ()
    init_container_statuses: tuple[_ApiContainerStatus, ...] = ()
    ephemeral_container_statuses: tuple[_ApiContainerStatus, ...] = ()


_NO_CONDITION = ApiCondition()
_NO_STATE = _ContainerState()


def convert_pod(metadata: ObjectMeta, raw_object: RawObject, *, includes_status_details: bool = False) -> Pod:
    api_spec, status = decode_json_as(raw_object.spec, ApiPodSpec), decode_json_as(raw_object.status, _PodStatus)
    node, api_spec.node_name = api_spec.node_name, ""
    pvc_names = api_spec.extract_pvc_names()
    spec = convert_pod_spec(api_spec)
    if status.extended_resource_claim_status is not None:
        spec = replace(spec, has_resource_claims=True)
    conditions = {condition.type: condition for condition in status.conditions}
    ready_condition = conditions.get("Ready", _NO_CONDITION)
    resize_status, resize_condition = _get_resize_state(status, conditions, metadata.generation)
    pod = Pod(
        name=metadata.name,
        namespace=metadata.namespace,
        uid=metadata.uid,
        created_s=convert_timestamp_s(metadata.creation_timestamp) or 0.0,
        labels=metadata.labels,
        annotations=metadata.get_filtered_annotations(),
        spec=spec,
        owner=convert_owner(metadata.owner_references),
        has_multiple_owners=len(metadata.owner_references) > 1,
        pvc_names=pvc_names,
        node=node,
        nominated_node=status.nominated_node_name,
        phase=status.phase,
        ready=ready_condition.status == "True",
        terminating=metadata.deletion_timestamp is not None,
        unschedulable_message="" if node else _get_unschedulable_message(conditions.get("PodScheduled", _NO_CONDITION)),
        started_s=convert_timestamp_s(status.start_time),
        ready_since_s=convert_timestamp_s(ready_condition.last_transition_time)
        if ready_condition.status == "True"
        else None,
        resize_status=resize_status,
        resize_since_s=convert_timestamp_s(resize_condition.last_transition_time),
        resize_message=sanitize_message(resize_condition.message),
        status_details=_convert_status_details(status) if includes_status_details or status.phase == "Failed" else None,
        container_statuses=_parse_eviction_statuses(status, conditions)
        or _convert_container_statuses(
            status, spec, _build_pod_context(metadata, raw_object, spec, status, conditions)
        ),
    )
    if node and REQUIRED_DOMAINS in pod.annotations:  # It has served its purpose, and the pod is like its siblings.
        pod = replace(pod, spec=remove_required_domains(pod))
    if RELEASED in pod.annotations and (marker := decode_release_marker(pod)):
        return replace(pod, is_released=True, owner=marker.owner)
    return pod


def _convert_status_details(status: _PodStatus) -> StatusDetails:
    statuses_by_role: dict[Literal["app", "init", "ephemeral"], tuple[_ApiContainerStatus, ...]] = {
        "app": status.container_statuses,
        "init": status.init_container_statuses,
        "ephemeral": status.ephemeral_container_statuses,
    }
    container_states = []
    for role, statuses in statuses_by_role.items():
        for state in (container_status.state or _NO_STATE for container_status in statuses):
            if state.terminated:
                container_states.append(ContainerState(role, state.terminated.reason, state.terminated.exit_code))
            elif state.waiting:
                container_states.append(ContainerState(role, state.waiting.reason))
    conditions = (
        PodCondition(
            intern(condition.type),
            intern(condition.status),
            condition.reason,
            convert_timestamp_s(condition.last_transition_time),
        )
        for condition in status.conditions
    )
    return StatusDetails(status.reason, tuple(container_states), tuple(conditions))


def _get_unschedulable_message(scheduled_condition: ApiCondition) -> str:
    if scheduled_condition.status == "False" and scheduled_condition.reason == "Unschedulable":
        return sanitize_message(scheduled_condition.message) or scheduled_condition.reason
    return ""


def _get_resize_state(
    status: _PodStatus, conditions: dict[str, ApiCondition], generation: int
) -> tuple[ResizeState, ApiCondition]:
    """Return the state of the resize that `generation` of the spec requests, and the condition that reports it."""

    def is_current(condition: ApiCondition) -> bool:
        # A kubelet before 1.34 sets no `observedGeneration`.
        return condition.status == "True" and not 0 < condition.observed_generation < generation

    if is_current(pending := conditions.get("PodResizePending", _NO_CONDITION)):
        return "Infeasible" if pending.reason == "Infeasible" else "Deferred", pending
    if is_current(in_progress := conditions.get("PodResizeInProgress", _NO_CONDITION)):
        return "Error" if in_progress.reason == "Error" else "InProgress", in_progress
    return _LEGACY_RESIZE_STATES.get(status.resize, ""), _NO_CONDITION


def _parse_eviction_statuses(status: _PodStatus, conditions: dict[str, ApiCondition]) -> tuple[ContainerStatus, ...]:
    """Read the containers' usage from the kubelet's eviction message, which outlasts its Event."""
    if status.reason != "Evicted" or _MEMORY_PRESSURE_MESSAGE not in status.message:
        return ()
    changes_s = (convert_timestamp_s(condition.last_transition_time) or 0.0 for condition in status.conditions)
    evicted_s = convert_timestamp_s(conditions.get("DisruptionTarget", _NO_CONDITION).last_transition_time)
    evicted_s = evicted_s or max(changes_s, default=0.0)
    return tuple(
        ContainerStatus(name, evicted_s=evicted_s, eviction_usage_bytes=convert_quantity("memory", usage))
        for name, usage in _CONTAINER_USAGE_PATTERN.findall(status.message)
    )


def _build_pod_context(
    metadata: ObjectMeta, raw_object: RawObject, spec: PodSpec, status: _PodStatus, conditions: dict[str, ApiCondition]
) -> PodContext:
    # Only an Event says why the sandbox was not created. The status shows no more than ContainerCreating.
    sandbox_condition = conditions.get("PodReadyToStartContainers", _NO_CONDITION)
    is_disrupted = conditions.get("DisruptionTarget", _NO_CONDITION).status == "True"
    return PodContext(
        raw_object.spec,
        convert_timestamp_s(sandbox_condition.last_transition_time or status.start_time),
        is_sandbox_lost=sandbox_condition.status == "False",
        is_sandbox_blocked=sandbox_condition.status != "True" and is_sandbox_limit_too_low(spec),
        is_stopping=is_disrupted or metadata.deletion_timestamp is not None or bool(status.reason),
    )


def _convert_container_statuses(
    status: _PodStatus, spec: PodSpec, pod_context: PodContext
) -> tuple[ContainerStatus, ...]:
    statuses: tuple[ContainerStatus, ...] = ()
    for reported_status in status.init_container_statuses + status.container_statuses:
        for container in spec.containers:
            if container.name == reported_status.name and (
                converted := _convert_container_status(reported_status, container, pod_context)
            ):
                statuses += (converted,)
    return statuses


def _convert_container_status(
    status: _ApiContainerStatus, container: Container, pod_context: PodContext
) -> ContainerStatus | None:
    """Return `None` if every field would have its default, as for most containers."""
    state, last_state = status.state or _NO_STATE, status.last_state or _NO_STATE
    allocated = requests = limits = None
    if status.allocated_resources:
        allocated = _convert_if_different(status.allocated_resources, container.requests)
    if status.resources and (status.resources.requests or status.resources.limits):
        requests = _convert_if_different(status.resources.requests, container.requests)
        limits = _convert_if_different(status.resources.limits, container.limits)
    limit_bytes = (limits or container.limits).memory_bytes
    oom_killed_s = oom_started_s = None
    is_oom_inferred = False
    for termination in (last_state.terminated, state.terminated):
        if termination and is_oom_kill(termination, container, limit_bytes, pod_context):
            oom_killed_s = convert_timestamp_s(termination.finished_at or termination.started_at)
            oom_started_s = convert_timestamp_s(termination.started_at) or None  # It is 1970 after a failed start.
            is_oom_inferred = termination.reason == "Error"
    waiting_reason = state.waiting.reason if state.waiting else ""
    if not (status.restart_count or waiting_reason or oom_killed_s or allocated or requests or limits):
        return None
    is_start_blocked = is_low_limit_start_error(state.terminated, limit_bytes) or (
        state.waiting is not None
        and (
            pod_context.is_sandbox_blocked
            or is_low_limit_start_error(state.waiting, limit_bytes)
            or is_low_limit_start_error(last_state.terminated, limit_bytes)
        )
    )
    return ContainerStatus(
        name=status.name,
        restart_count=status.restart_count,
        waiting_reason=waiting_reason,
        oom_killed_s=oom_killed_s,
        is_oom_inferred=is_oom_inferred,
        oom_started_s=oom_started_s,
        start_blocked_s=pod_context.sandbox_changed_s if is_start_blocked else None,
        is_terminated=state.terminated is not None,
        allocated=allocated,
        requests=requests,
        limits=limits,
    )


def _convert_if_different(quantities: Quantities, spec_amounts: Resources) -> Resources | None:
    reported_amounts = convert_resources(quantities)
    return None if reported_amounts is spec_amounts or reported_amounts == spec_amounts else reported_amounts
