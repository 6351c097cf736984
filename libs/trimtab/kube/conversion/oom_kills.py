"""Recognises a lack of memory in a container's status, in the forms that container runtimes report."""

import re
from datetime import datetime
from typing import NamedTuple

from msgspec import Raw

from trimtab.api.objects import Container, PodSpec
from trimtab.kube.conversion.common import ApiStruct, convert_timestamp_s, decode_json_as
from trimtab.units import MIB

# The runtime's own process is charged to the cgroup. runc 1.1 fails at 6Mi, and CRI-O refuses less than 12Mi.
_MIN_STARTABLE_LIMIT_BYTES = 16 * MIB
_START_ERROR_REASONS = ("StartError", "ContainerCannotRun", "CreateContainerError", "RunContainerError")
# The messages of runc, crun, CRI-O and Docker.
_LOW_LIMIT_PATTERN = re.compile(r"OOM-killed|memory limit.{0,30} too low|minimum memory limit", re.IGNORECASE)
_INVALID_COMMAND_MESSAGE = 'exec: "'
_SIGKILL_EXIT_CODE, _SIGTERM_EXIT_CODE = 137, 143


class WaitingState(ApiStruct):
    reason: str = ""
    message: str = ""


class TerminatedState(ApiStruct):
    reason: str = ""
    message: str = ""
    exit_code: int = 0
    started_at: datetime | None = None
    finished_at: datetime | None = None


class PodContext(NamedTuple):
    """The state of a pod that the statuses of its containers are interpreted in."""

    raw_spec: Raw
    sandbox_changed_s: float | None  # When the sandbox was last created or lost, else when the pod started.
    is_sandbox_lost: bool
    is_sandbox_blocked: bool  # There is no sandbox, and the pod's memory limit may be too low for one.
    is_stopping: bool  # The pod is being deleted, evicted or preempted, or has exceeded its deadline.


class _Probe(ApiStruct):
    termination_grace_period_seconds: int | None = None


class _Lifecycle(ApiStruct):
    post_start: dict[str, Raw] | None = None


class _ContainerKillSettings(ApiStruct):
    name: str
    liveness_probe: _Probe | None = None
    startup_probe: _Probe | None = None
    lifecycle: _Lifecycle | None = None


class _PodKillSettings(ApiStruct):
    """The fields of a pod's spec that determine when the kubelet kills a container. They are rarely decoded."""

    termination_grace_period_seconds: int = 30
    restart_policy: str = "Always"
    containers: tuple[_ContainerKillSettings, ...] = ()
    init_containers: tuple[_ContainerKillSettings, ...] = ()


def is_oom_kill(
    termination: TerminatedState, container: Container, limit_bytes: int | None, pod_context: PodContext
) -> bool:
    """Return whether `termination` shows that `container`, with a memory limit of `limit_bytes`, lacked memory."""
    is_sigkill = termination.exit_code == _SIGKILL_EXIT_CODE
    if termination.reason == "OOMKilled":
        # The runtime also gives this reason to a requested stop, if any child process was OOM-killed earlier.
        return is_sigkill or not (termination.exit_code == _SIGTERM_EXIT_CODE or pod_context.is_stopping)
    if termination.reason == "Error" and is_sigkill:  # containerd can miss the OOM event.
        return bool(limit_bytes) and not _may_be_killed_by_kubelet(termination, container, pod_context)
    return is_low_limit_start_error(termination, limit_bytes)


def _may_be_killed_by_kubelet(termination: TerminatedState, container: Container, pod_context: PodContext) -> bool:
    """Return whether the kubelet had a cause to stop `container`, and time to wait for its grace period."""
    started_s, finished_s = convert_timestamp_s(termination.started_at), convert_timestamp_s(termination.finished_at)
    if pod_context.is_stopping or started_s is None or finished_s is None:
        return True
    pod_settings = decode_json_as(pod_context.raw_spec, _PodKillSettings)
    all_settings = pod_settings.init_containers + pod_settings.containers
    settings = next(settings for settings in all_settings if settings.name == container.name)
    probes = [probe for probe in (settings.liveness_probe, settings.startup_probe) if probe]
    probe_grace_periods_s = filter(None, (probe.termination_grace_period_seconds for probe in probes))
    if finished_s - started_s < min([pod_settings.termination_grace_period_seconds, *probe_grace_periods_s]):
        return False
    # A container is stopped if its sandbox dies, but any pod that ends also loses its sandbox.
    is_restartable = pod_settings.restart_policy != "Never"
    return bool(
        probes
        or (settings.lifecycle and settings.lifecycle.post_start)
        or container.restart_on_resize
        or (container.role == "sidecar" and pod_settings.restart_policy != "Always")
        or (is_restartable and (pod_context.is_sandbox_lost or (pod_context.sandbox_changed_s or 0.0) >= finished_s))
    )


def is_low_limit_start_error(state: WaitingState | TerminatedState | None, limit_bytes: int | None) -> bool:
    """Return whether `state` is a failure to start under the memory limit `limit_bytes`.

    The message depends on when the runtime's process was killed, and often does not mention memory.
    """
    if state is None or state.reason not in _START_ERROR_REASONS or not limit_bytes:
        return False
    if _LOW_LIMIT_PATTERN.search(state.message):
        return True
    return limit_bytes < _MIN_STARTABLE_LIMIT_BYTES and _INVALID_COMMAND_MESSAGE not in state.message


def is_sandbox_limit_too_low(spec: PodSpec) -> bool:
    """Return whether the memory limit of the pod's cgroup, which follows from `spec`, may be too low for a sandbox."""
    total_bytes = 0
    for container in spec.containers:
        limit_bytes = container.limits.memory_bytes
        if not limit_bytes or limit_bytes >= _MIN_STARTABLE_LIMIT_BYTES:
            return False
        total_bytes += 0 if container.role == "init" else limit_bytes
    return total_bytes < _MIN_STARTABLE_LIMIT_BYTES
