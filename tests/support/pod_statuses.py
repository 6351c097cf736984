"""Pod statuses in the form that the kubelet writes them, for tests of their conversion and its consequences."""

from msgspec.structs import replace

from tests.harness import objects
from tests.harness.pod_status import format_timestamp
from trimtab.kube.conversion import convert_dict

_STATUS_FIELDS = ("phase", "ready", "container_statuses", "resize_status", "resize_since_s", "resize_message")


def build_condition(condition_type, status, time_s, **fields):
    return {"type": condition_type, "status": status, "lastTransitionTime": format_timestamp(time_s), **fields}


def build_terminated_state(reason, exit_code, started_s, finished_s, **fields):
    times = {"startedAt": format_timestamp(started_s), "finishedAt": format_timestamp(finished_s)}
    return {"terminated": {"reason": reason, "exitCode": exit_code, **times, **fields}}


def convert_pod_with_status(status, metadata=None, **pod_options):
    manifest = objects.build_pod("web-0", "shop", **pod_options)
    return convert_dict(manifest | {"metadata": manifest["metadata"] | (metadata or {}), "status": status})


def copy_status(source_pod, pod):
    """Return `pod` with the fields that `source_pod` has from the kubelet."""
    return replace(pod, **{name: getattr(source_pod, name) for name in _STATUS_FIELDS})
