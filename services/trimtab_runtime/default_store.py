"""The directories that hold state when --store is not given."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.errors import TrimtabError

if TYPE_CHECKING:
    from trimtab.store.bucket import StorageBucket


def get_default_store(source: str) -> str:
    """Return the store directory for `source`: an API server's URL, or a broker's address and a topic prefix."""
    name = re.sub(r"[^A-Za-z0-9.]+", "-", source.removeprefix("https://")).strip(".-")[-200:]
    return str(_get_state_directory() / name)


async def find_other_default_stores(location: str, cluster: str, cluster_uid: str) -> list["StorageBucket"]:
    """Return the default stores besides `location` that the same cluster used, embedded or with other topics."""
    from trimtab.store.bucket import StorageBucket
    from trimtab.store.identity import read_store_uid

    buckets = []
    for directory in sorted(_get_state_directory().glob("*/")):
        with suppress(TrimtabError):
            bucket = StorageBucket(str(directory))
            if bucket.location != location and await read_store_uid(bucket, cluster, dry_run=True) == cluster_uid:
                buckets.append(bucket)
    return buckets


def _get_state_directory() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "trimtab"
