"""The UID of the cluster that the topics' records belong to, read from `nodes`.

A claim is the Namespace kube-system under a key of its own, `CLUSTER/identity/RANDOM|…`. Compaction therefore keeps
every claim, and the first one wins. On topics with no claim, the watcher's own record of that Namespace counts.
"""

import asyncio
import secrets
from contextlib import suppress

from trimtab.api import codec
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.records import SCHEMA_VERSION, Record
from trimtab.api.topics import Partitioner, Topic
from trimtab.errors import InvalidInputError, UnavailableError
from trimtab.settings import Settings
from trimtab.stream.kafka.dry_run import get_key_scope
from trimtab.stream.kafka.options import KafkaOptions
from trimtab.stream.kafka.reader import KafkaReader, PartitionKey
from trimtab.stream.kafka.serialization import IncomingMessage
from trimtab.stream.kafka.writer import KafkaWriter

_NODES_KEY = (Topic.NODES, 0)
_POLL_INTERVAL_S = 0.02


class _IdentityLog:
    def __init__(self, settings: Settings) -> None:
        # In order of precedence. A live claim binds every process, and a dry run's claim only dry runs.
        self._scopes = [get_key_scope(settings.cluster, dry_run=dry_run) for dry_run in (False, settings.dry_run)]
        self._claimed_uids: dict[str, str] = {}
        self._published_uids: dict[str, str] = {}
        self.has_heartbeat = False

    def on_messages(self, _key: PartitionKey, messages: list[IncomingMessage]) -> None:
        for message in messages:
            key_scope, _, name = (message.key or b"").decode(errors="replace").partition("|")
            scope, claim_separator, _ = key_scope.partition("/identity/")
            if scope not in self._scopes or message.value is None:
                continue
            self.has_heartbeat |= name == "heartbeat"
            if name == "Namespace//kube-system":
                with suppress(InvalidInputError):
                    self._add_record(codec.decode_record(message.value), scope, is_claim=bool(claim_separator))

    def get_uid(self) -> str | None:
        uids = (
            uids_by_scope.get(scope)
            for scope in self._scopes
            for uids_by_scope in (self._claimed_uids, self._published_uids)
        )
        return next(filter(None, uids), None)

    def has_claim(self) -> bool:
        return bool(self._claimed_uids)

    def _add_record(self, record: Record, scope: str, *, is_claim: bool) -> None:
        if isinstance(record.body, Namespace) and is_claim:
            self._claimed_uids.setdefault(scope, record.body.uid)
        elif isinstance(record.body, Namespace):
            self._published_uids[scope] = record.body.uid


async def resolve_topics_uid(options: KafkaOptions, settings: Settings, claim_uid: str | None) -> str | None:
    """Return the UID that the topics belong to, after claiming them for `claim_uid` if they belong to no other.

    With no `claim_uid`, wait for a watcher. The result is `None` if that watcher publishes no kube-system Namespace.
    """
    identity_log, offsets = _IdentityLog(settings), {_NODES_KEY: 0}
    reader = KafkaReader(options, lambda: [offsets], identity_log.on_messages, _raise_error)
    read_task: asyncio.Task[None] | None = None

    async def poll_reader() -> None:
        assert read_task is not None
        for finished_task in (await asyncio.wait([read_task], timeout=_POLL_INTERVAL_S))[0]:
            finished_task.result()

    async def read_to_end() -> None:
        end_offset = (await reader.fetch_end_offsets([_NODES_KEY]))[_NODES_KEY]
        while offsets[_NODES_KEY] < end_offset:
            await poll_reader()

    try:
        await reader.open()
        offsets |= await reader.fetch_start_offsets([_NODES_KEY])
        reader.request_reassignment()
        read_task = asyncio.create_task(reader.run())
        await read_to_end()
        if claim_uid and not identity_log.has_claim() and identity_log.get_uid() in (None, claim_uid):
            await _publish_claim(options, settings, claim_uid)
            await read_to_end()
        while identity_log.get_uid() is None and not identity_log.has_heartbeat:
            await poll_reader()
        return identity_log.get_uid()
    finally:
        if read_task:
            read_task.cancel()
        await reader.close()


async def _publish_claim(options: KafkaOptions, settings: Settings, uid: str) -> None:
    key_scope = f"{get_key_scope(settings.cluster, dry_run=settings.dry_run)}/identity/{secrets.token_hex(8)}"
    writer = KafkaWriter(options, Partitioner(settings.cluster), lambda _, error: _raise_error(error), key_scope)
    try:
        await writer.open()
        await writer.send_records(
            [Record(SCHEMA_VERSION, settings.cluster, 0.0, Namespace(name="kube-system", uid=uid))]
        )
    finally:
        await writer.close()


def _raise_error(error: UnavailableError | InvalidInputError) -> None:
    raise error
