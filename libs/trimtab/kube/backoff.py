"""The delay before a failed API call is retried."""

import random

from trimtab.kube.responses import ApiStatusError

_INITIAL_BACKOFF_S = 0.2
_MAX_BACKOFF_S = 5.0
_MAX_RETRY_AFTER_S = 60.0


def compute_backoff_s(failure_count: int, error: Exception) -> float:
    """Return the delay after `failure_count` consecutive failures, or the `Retry-After` of `error` if longer.

    The delay doubles with each failure, and has jitter so that the watches do not all reconnect at once.
    """
    retry_after_s = error.retry_after_s if isinstance(error, ApiStatusError) else None
    backoff_s = min(_INITIAL_BACKOFF_S * 2.0 ** min(failure_count - 1, 10), _MAX_BACKOFF_S) * random.uniform(0.5, 1.0)
    return max(backoff_s, min(retry_after_s or 0.0, _MAX_RETRY_AFTER_S))
