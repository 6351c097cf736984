"""How the records of a surge are read by the console, Events and replay."""

from trimtab.api.records import Action
from trimtab.api.refusals import RefusalCode
from trimtab.api.verification_codes import VerificationCode

_CODES_WITHOUT_ROLLBACK = (RefusalCode.POD_CHANGED, RefusalCode.NO_OWNER, VerificationCode.NO_EFFECT)


def is_rollback(action: Action) -> bool:
    """Return whether `action` ends a surge whose released pod returns to its ReplicaSet."""
    if action.phase == "abandoned" and action.code not in _CODES_WITHOUT_ROLLBACK:
        return action.is_surge and (bool(action.replacement) or action.code == VerificationCode.RECOVERED)
    return action.is_surge and action.phase == "missed"


def describe_procedure(action: Action) -> str:
    """Return a clause on the order of the eviction and the replacement, or "" without `--surge`."""
    if action.code == VerificationCode.RECOVERED:
        return ""
    if not action.is_surge:
        return action.surge_refusal and f"no surge applies, since {action.surge_refusal}"
    return "the replacement starts first" + ", on a node that the node autoscaler adds" * action.awaits_node
