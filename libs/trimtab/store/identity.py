"""The UID of the cluster that a store's state belongs to."""

from trimtab.errors import InvalidInputError
from trimtab.store.bucket import StorageBucket
from trimtab.store.envelope import CorruptDataError, decode_envelope, encode_envelope

_KIND = "trimtab-identity"


async def read_store_uid(bucket: StorageBucket, cluster: str, *, dry_run: bool) -> str | None:
    """Return the UID that has claimed `bucket`, or `None`. A dry run's claim applies only to dry runs."""
    for key_prefix in dict.fromkeys(_get_key_prefix(cluster, is_dry_run) for is_dry_run in (False, dry_run)):
        if (data := await bucket.read_object(key_prefix, 1)) is not None:
            try:
                return decode_envelope(_KIND, data, f"{bucket.location}/{key_prefix}").decode()
            except CorruptDataError as error:
                raise InvalidInputError(f"{error}; delete it if this store belongs to this cluster") from error
    return None


async def claim_store(bucket: StorageBucket, cluster: str, uid: str, *, dry_run: bool) -> str:
    """Return the UID that the store belongs to, which is `uid` unless another claim came first."""
    while (owner_uid := await read_store_uid(bucket, cluster, dry_run=dry_run)) is None:
        await bucket.create_object(_get_key_prefix(cluster, dry_run), 1, encode_envelope(_KIND, uid.encode()))
    return owner_uid


def _get_key_prefix(cluster: str, dry_run: bool) -> str:
    return f"{cluster}/{'dry-run-identity' if dry_run else 'identity'}"
