"""The codes that verification stores in `Action.code`."""

from enum import StrEnum


class VerificationCode(StrEnum):
    """Why an action that passed the gate did not end as predicted.

    `Action.code` is a plain string, since it also holds `RefusalCode` values and codes of later releases.
    """

    # Phase `abandoned`.
    LOST_CALL = "lost-call"  # No response arrived and the pod is unchanged, but a proxy may still deliver the call.
    NO_EFFECT = "undone"  # The API server accepted the call, but the pod is unchanged. `missed` in a surge.
    RECOVERED = "recovered"  # A released pod had no open action. Phase `done` if it was evicted, not adopted.

    # Phase `verified`: the prediction could not be tested.
    SUPERSEDED = "superseded"
    REPLACEMENT_REMOVED = "removed"  # Phase `missed` when it happens to two consecutive moves.

    # Phase `missed`.
    EVICTION_BLOCKED = "eviction-blocked"  # A surged replacement was available, but the pod could not be evicted.
    NOT_ACTUATED = "not-enacted"  # The kubelet did not complete an in-place resize.
    NOT_READY = "not-ready"
    NOT_REPLACED = "not-replaced"
    OVERRIDDEN = "overridden"  # Another webhook or policy reverted the size that admission set.
    PENDING = "pending"
    REPLACEMENT_FAILED = "failed"
    SIZE_REFUSED = "size-refused"  # No pod of the new size could be created, so admission kept the template's size.
    STUCK_TERMINATING = "stuck"
    WRONG_PLACEMENT = "wrong-place"
    WRONG_SIZE = "wrong-size"  # Admission did not set the size, even if its replicas are live.
