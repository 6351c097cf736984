"""Derives workloads from the names that controllers and pipelines generate."""

import re

from trimtab.cluster.sizing_groups import RANDOM_CHARACTER

KindAndName = tuple[str, str]

_CONTROLLER_NAME_PATTERNS = {
    "Job": ("CronJob", re.compile(r"(.+)-[0-9]{8}")),
    "ReplicaSet": ("Deployment", re.compile(rf"(.+)-{RANDOM_CHARACTER}{{6,10}}")),
    "ReplicationController": ("DeploymentConfig", re.compile(r"(.+)-[0-9]{1,4}")),
}
_GENERATED_POD_PATTERN = re.compile(rf"(.+)-{RANDOM_CHARACTER}{{5}}")
_ORDINAL_POD_PATTERN = re.compile(r"(.+)-[0-9]+")


def guess_controller_owner(controller: KindAndName) -> KindAndName | None:
    """Return the owner that generates names like that of `controller`, if there is one."""
    if controller[0] not in _CONTROLLER_NAME_PATTERNS:
        return None
    kind, pattern = _CONTROLLER_NAME_PATTERNS[controller[0]]
    return (kind, match[1]) if (match := pattern.fullmatch(controller[1])) else None


def guess_workload(pod: str) -> KindAndName:
    if match := _GENERATED_POD_PATTERN.fullmatch(pod):
        owners = (guess_controller_owner((kind, match[1])) for kind in ("Job", "ReplicaSet"))
        return next(filter(None, owners), ("DaemonSet", match[1]))
    return ("StatefulSet", match[1]) if (match := _ORDINAL_POD_PATTERN.fullmatch(pod)) else ("Pod", pod)
