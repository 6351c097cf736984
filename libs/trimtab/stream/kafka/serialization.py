"""Records to and from Kafka messages."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from trimtab.api import codec
from trimtab.api.records import ObjectDeleted, Record, Tombstone, UsageBatch
from trimtab.api.topics import Partitioner, Topic, get_record_address
from trimtab.errors import InvalidInputError

_TOMBSTONE_HEADER = "trimtab-record"
_MAX_SAMPLES_PER_MESSAGE = 4_000  # under the size limit even if every name is as long as Kubernetes allows
_USAGE_COLUMNS = ("workloads", "pods", "containers", "times_s", "cpu_millicores", "memory_bytes")

Headers = Sequence[tuple[str, bytes]]


class OutgoingMessage(NamedTuple):
    topic: Topic
    partition: int
    key: bytes
    value: bytes | None
    headers: Headers


class IncomingMessage(Protocol):
    offset: int
    timestamp: float  # seconds from Faust, milliseconds from aiokafka
    key: bytes | None
    value: bytes | None
    headers: Headers


def serialize_record(record: Record, partitioner: Partitioner, key_scope: str = "") -> Iterator[OutgoingMessage]:
    address = get_record_address(record.body)
    key = f"{key_scope or record.cluster}|{address.key}".encode()
    destination = (address.topic, partitioner.get_record_partition(record.body, address), key)
    for chunk in _split_usage_batch(record):
        data = codec.encode_record(chunk)
        if isinstance(record.body, ObjectDeleted | Tombstone):
            # A null value lets compaction delete the key; the header keeps the epoch that fences a former leader.
            yield OutgoingMessage(*destination, None, [(_TOMBSTONE_HEADER, data)])
        else:
            yield OutgoingMessage(*destination, data, [])


def deserialize_message(
    message: IncomingMessage, topic: Topic, partition: int, partitioner: Partitioner, key_scope: str = ""
) -> Record | None:
    """Return the record in `message`, or raise `InvalidInputError`.

    Return `None` for another cluster's record, and for a tombstone with no header, with which an operator deletes a
    bad record.
    """
    cluster, separator, _ = (message.key or b"").partition(b"|")
    data = message.value if message.value is not None else dict(message.headers or ()).get(_TOMBSTONE_HEADER)
    if data is None or (separator and cluster != (key_scope or partitioner.cluster).encode()):
        return None
    record = codec.decode_record(data)
    if record.cluster != partitioner.cluster:
        return None
    # Otherwise permission to write one topic would allow forging the records of every topic.
    address = get_record_address(record.body)
    if address.topic is not topic or partitioner.get_record_partition(record.body, address) != partition:
        raise InvalidInputError(
            f"this {type(record.body).__name__} record does not belong in partition {partition} of {topic}"
        )
    return record


def _split_usage_batch(record: Record) -> Iterator[Record]:
    usage = record.body
    if not isinstance(usage, UsageBatch) or len(usage.pods) <= _MAX_SAMPLES_PER_MESSAGE:
        yield record
        return
    for start_index in range(0, len(usage.pods), _MAX_SAMPLES_PER_MESSAGE):
        columns = {
            name: getattr(usage, name)[start_index : start_index + _MAX_SAMPLES_PER_MESSAGE] for name in _USAGE_COLUMNS
        }
        yield replace(record, body=replace(usage, **columns))
