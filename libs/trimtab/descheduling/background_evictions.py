"""The descheduler's feature gate EvictionsInBackground, under which another controller completes an eviction."""

from functools import cache

from trimtab.api.objects import Pod
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.errors import InvalidInputError
from trimtab.settings import Settings

REQUEST_EVICT_ONLY_ANNOTATION = "descheduler.alpha.kubernetes.io/request-evict-only"
EVICTION_IN_PROGRESS_ANNOTATION = "descheduler.alpha.kubernetes.io/eviction-in-progress"
EVICTION_STARTED_MESSAGE = "Eviction triggered evacuation"  # In the 429 response of KubeVirt's webhook.
_FEATURE_GATE = "EvictionsInBackground"
_ALL_ALPHA_GATE = "AllAlpha"
_IGNORED_GATES = ("AllBeta", "ContextualLogging", "LoggingAlphaOptions", "LoggingBetaOptions")


@cache
def parse_feature_gates(declarations: tuple[str, ...]) -> bool:
    """Return whether `declarations`, the values of --feature-gates, enable evictions in the background."""
    values = {}
    for entry in filter(None, (entry.strip() for declaration in declarations for entry in declaration.split(","))):
        name, _, value = (part.strip() for part in entry.partition("="))
        if name not in (_FEATURE_GATE, _ALL_ALPHA_GATE, *_IGNORED_GATES) or value.lower() not in ("true", "false"):
            raise InvalidInputError(f"--feature-gates {entry!r} must be {_FEATURE_GATE}=true or {_FEATURE_GATE}=false")
        values[name] = value.lower() == "true"
    return values.get(_FEATURE_GATE, values.get(_ALL_ALPHA_GATE, False))


def is_evicted_in_background(settings: Settings, pod: Pod) -> bool:
    return REQUEST_EVICT_ONLY_ANNOTATION in pod.annotations and parse_feature_gates(settings.feature_gates)


def check_eviction_in_progress(settings: Settings, pod: Pod) -> Refusal | None:
    if EVICTION_IN_PROGRESS_ANNOTATION not in pod.annotations or not is_evicted_in_background(settings, pod):
        return None
    return Refusal(RefusalCode.EVICTION_IN_PROGRESS, f"it is annotated {EVICTION_IN_PROGRESS_ANNOTATION}", pod.name)
