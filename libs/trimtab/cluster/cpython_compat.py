"""The only use of CPython's reference counts, which are an implementation detail that a contract test pins."""

from sys import getrefcount
from typing import Any

# The pool's key, the pool's value, the copied list, the loop variable and the argument of `getrefcount`.
_INTERNAL_REFERENCE_COUNT = 5


def delete_unreferenced_entries(pool: dict[Any, Any]) -> None:
    """Delete each entry that nothing outside `pool` references. Each key of `pool` must be its own value."""
    for value in list(pool):  # A copy, since an outage simulation's thread may be adding entries.
        if getrefcount(value) <= _INTERNAL_REFERENCE_COUNT:
            pool.pop(value, None)
