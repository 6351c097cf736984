"""Snapshots and the journal of actions, in a directory and on a real S3 server."""

import asyncio
import secrets
import shutil
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.harness.kafka import generate_topic_prefix
from tests.harness.processes import reserve_port
from tests.harness.product import run_trimtab
from tests.support.api_builders import build_record
from tests.support.fake_processors import build_action
from trimtab.api.cluster_scoped import ZoneHistory
from trimtab.errors import AccessDeniedError, InvalidInputError, UnavailableError
from trimtab.store import journal as journal_module
from trimtab.store.bucket import StorageBucket
from trimtab.store.journal import RETENTION_S, ActionJournal
from trimtab.store.snapshots import LogPosition, OwnershipLostError, Snapshot, SnapshotStore

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "data" / "store-v1"
RECORDING_PATH = Path(__file__).parents[2] / "examples/zone-outage.jsonl.gz"


@pytest.fixture
def s3_url(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    return f"{s3.url}/{secrets.token_hex(4)}"


@pytest.fixture(params=["directory", "s3"])
def bucket(request, tmp_path):
    return StorageBucket(request.getfixturevalue("s3_url") if request.param == "s3" else str(tmp_path))


async def save_as_new_owner(bucket, *states):
    snapshots = SnapshotStore(bucket, "state")
    await snapshots.load_snapshot()
    for state in states:
        await snapshots.save_snapshot(Snapshot(state, LogPosition("metrics", len(state))))
    return snapshots


async def overwrite_snapshot(bucket, sequence_number, transform_data):
    data = await bucket.read_object("state", sequence_number)
    await bucket.delete_objects("state", [sequence_number])
    await bucket.create_object("state", sequence_number, transform_data(data))


async def test_newest_snapshot_is_loaded_and_old_ones_are_pruned(bucket):
    assert await SnapshotStore(bucket, "state").load_snapshot() is None
    await save_as_new_owner(bucket, b"1", b"22", b"333", b"4444", b"five\n")
    assert await SnapshotStore(bucket, "state").load_snapshot() == (b"five\n", LogPosition("metrics", 5))
    assert await bucket.list_sequence_numbers("state") == [3, 4, 5]


async def test_directories_are_listed_and_save_time_is_read_from_header(bucket):
    snapshots = SnapshotStore(bucket, "state/0-of-1")
    assert await snapshots.read_save_time_s() is None
    await snapshots.save_snapshot(Snapshot(b"state"), saved_s=42.0)
    assert await bucket.list_directories("state") == ["0-of-1"]
    assert await snapshots.read_save_time_s() == 42.0
    await bucket.create_object("state/0-of-1", 2, b"")
    assert await snapshots.read_save_time_s() > 42.0


@pytest.mark.parametrize("later_save_count", [1, 6], ids=["sequence number exists", "sequence number pruned"])
async def test_former_owner_cannot_overwrite_snapshot(bucket, later_save_count):
    former_owner = await save_as_new_owner(bucket, b"old")
    await save_as_new_owner(bucket, *[b"new"] * later_save_count)
    for _ in range(2):
        with pytest.raises(OwnershipLostError):
            await former_owner.save_snapshot(Snapshot(b"stale"))
    assert (await SnapshotStore(bucket, "state").load_snapshot()).state == b"new"


async def test_one_concurrent_create_succeeds(bucket):
    assert sum(await asyncio.gather(*(bucket.create_object("race", 1, bytes([index])) for index in range(6)))) == 1


@pytest.mark.parametrize(
    "corrupt_data",
    [lambda data: data[:-1], lambda data: b"", lambda data: data.replace(b'"offset":6', b'"offset":7')],
    ids=["truncated", "empty", "changed"],
)
async def test_corrupt_snapshot_falls_back_to_previous(bucket, corrupt_data):
    await save_as_new_owner(bucket, b"first", b"second")
    await overwrite_snapshot(bucket, 2, corrupt_data)
    assert (await SnapshotStore(bucket, "state").load_snapshot()).state == b"first"
    await save_as_new_owner(bucket, b"third")
    assert (await SnapshotStore(bucket, "state").load_snapshot()).state == b"third"


async def test_newer_format_is_rejected_with_object_name(bucket):
    await save_as_new_owner(bucket, b"first", b"second")
    await overwrite_snapshot(bucket, 2, lambda _: b'{"format":"trimtab-snapshot","version":2}\nanything')
    with pytest.raises(InvalidInputError, match="state/000000000002 has trimtab-snapshot format 2"):
        await SnapshotStore(bucket, "state").load_snapshot()


async def test_format_1_is_readable(tmp_path):
    bucket = StorageBucket(str(shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "store")))
    assert await SnapshotStore(bucket, "snapshots").load_snapshot() == (
        b"the state",
        LogPosition("trimtab.metrics", 42),
    )
    assert [record.body.phase for record in await ActionJournal(bucket, "actions").read_new_records()] == [
        "intent",
        "done",
    ]


async def test_concurrent_journal_writers_lose_no_records(bucket):
    first_journal, second_journal = ActionJournal(bucket, "actions"), ActionJournal(bucket, "actions")
    records = [build_record(build_action(f"move-{index}"), index) for index in range(4)]
    for journal, record in zip((first_journal, second_journal, second_journal, first_journal), records, strict=True):
        await journal.append_records([record])
    assert await first_journal.read_new_records() == records[1:3]
    assert await ActionJournal(bucket, "actions").read_new_records() == records


async def test_pruning_leaves_one_segment_of_recent_actions(bucket, monkeypatch):
    monkeypatch.setattr(journal_module, "_MAX_SEGMENTS", 3)
    monkeypatch.setattr(journal_module, "_MAX_REFUSALS", 1)
    journal = ActionJournal(bucket, "actions")
    records = [
        build_record(build_action("a", phase), index)
        for index, phase in enumerate(("done", "done", "refused", "refused"))
    ]
    for record in records:
        await journal.append_records([record])
    await journal.prune_segments(now_s=RETENTION_S + 0.5)
    assert len(await bucket.list_sequence_numbers("actions")) == 1
    assert await ActionJournal(bucket, "actions").read_new_records() == [records[1], records[3]]


async def test_pruning_keeps_latest_history_of_each_zone(tmp_path, monkeypatch):
    monkeypatch.setattr(journal_module, "_MAX_SEGMENTS", 1)
    bucket = StorageBucket(str(tmp_path))
    journal = ActionJournal(bucket, "actions")
    records = [build_record(ZoneHistory(name=zone, updated_s=index), index + 1) for index, zone in enumerate("aba")]
    for record in records:
        await journal.append_records([record])
    await journal.prune_segments(now_s=10)
    assert await ActionJournal(bucket, "actions").read_new_records() == records[1:]


async def test_wrong_credentials_are_distinguished_from_outage(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    with pytest.raises(AccessDeniedError, match="cannot list the store s3://") as denial_info:
        await StorageBucket(s3_url).list_sequence_numbers("state")
    assert "a-wrong-secret" not in str(denial_info.value)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{reserve_port()}")
    with pytest.raises(UnavailableError) as outage_info:
        await StorageBucket(s3_url).create_object("state", 1, b"")
    assert not isinstance(outage_info.value, AccessDeniedError)


@pytest.mark.parametrize(("status", "expected_error"), [(200, "ignores"), (501, "does not implement")])
async def test_store_without_create_only_writes_is_rejected(s3_url, monkeypatch, status, expected_error):
    stored_paths = set()

    async def handle_request(request):
        if request.method != "PUT":
            stored_paths.clear()
            return web.Response(text="<DeleteResult><Deleted><Key>probe</Key></Deleted></DeleteResult>")
        if status == 200:
            stored_paths.add(request.path)
        return web.Response(status=status, headers={"ETag": '"1"'})

    async with RawTestServer(handle_request) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
        with pytest.raises(InvalidInputError, match=f"{s3_url} {expected_error} create-only writes"):
            await StorageBucket(s3_url).create_object("state", 1, b"")
    assert not stored_paths


def test_run_exits_at_startup_without_create_only_writes(s3, s3_url, kafka):
    flags = [f"--kafka={kafka.address}", f"--topic-prefix={generate_topic_prefix()}", "--partitions=1"]
    flags += [f"--store={s3_url}", "--listen=127.0.0.1:0", f"--recording={RECORDING_PATH}"]
    result = run_trimtab("run", "recommender", *flags, env=s3.env | {"AWS_CONDITIONAL_PUT": "disabled"}, timeout_s=60)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert "does not implement create-only writes" in result.stderr


@pytest.mark.parametrize("location", ["ftp://127.0.0.1/state", "s3://key:secret@bucket"])
def test_invalid_store_location_is_rejected(location):
    with pytest.raises(InvalidInputError, match="--store"):
        StorageBucket(location)
