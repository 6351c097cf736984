"""Readers skip a record with an unknown enum value or type tag, keep the others, and still reject malformed input."""

import gzip
import json
import zlib
from types import SimpleNamespace

import msgspec
import pytest

from tests.compatibility.serialized_names import DATA_DIRECTORY, SKEWED_RECORDING
from tests.support.cli_runner import run_cli_in_process
from tests.support.fake_processors import SpyProcessor, build_service, get_processors
from trimtab.api.topics import Topic
from trimtab.errors import InvalidInputError
from trimtab.settings import Settings
from trimtab.sizing.snapshot import restore_baselines, restore_model
from trimtab.store.bucket import StorageBucket
from trimtab.store.journal import RETENTION_S, ActionJournal
from trimtab.stream.kafka.driver import KafkaDriver
from trimtab.stream.kafka.options import KafkaOptions

WORKLOAD = ["shop", "Deployment", "web"]
UNKNOWN_FIELDS = [{"phase": "future"}, {"purposes": ["move", "future"]}, {"type": "Future"}]
parametrize_unknown_fields = pytest.mark.parametrize(
    "unknown_fields", UNKNOWN_FIELDS, ids=lambda fields: next(iter(fields))
)


def encode_action(action_id, time_s=1.0, **fields):
    body = {"type": "Action", "id": action_id, "phase": "done", "verb": "evict", "workload": WORKLOAD}
    body |= {"pod": "web-0", "pod_uid": "uid", "purposes": ["move"], "reason": "skew", **fields}
    return json.dumps({"version": 1, "cluster": "default", "time_s": time_s, "body": body}).encode()


def write_journal_segment(directory, sequence_number, *lines):
    content = b"\n".join(lines)
    header = json.dumps({"format": "trimtab-actions", "version": 1, "crc32": zlib.crc32(content)}).encode()
    (directory / "actions").mkdir(exist_ok=True)
    (directory / "actions" / f"{sequence_number:012}").write_bytes(header + b"\n" + content)


def build_snapshot(*baselines):
    snapshot = msgspec.msgpack.decode((DATA_DIRECTORY / "model-snapshot-v1.msgpack").read_bytes())
    return msgspec.msgpack.encode(snapshot | {"baselines": baselines})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (encode_action("a", phase=1), "not a Trimtab record"),
        (encode_action("a", type=None), "not a Trimtab record"),
        (encode_action("a", pod=[]), "not a Trimtab record"),
        (encode_action("a", phase="future")[:-5], "not a Trimtab record"),
        (encode_action("a", phase="future").replace(b'"version": 1', b'"version": 2'), "has version 2"),
    ],
    ids=["enum-type", "tag-type", "field-type", "truncated", "version"],
)
async def test_journal_rejects_malformed_record(tmp_path, line, message):
    write_journal_segment(tmp_path, 1, encode_action("first"), line)
    with pytest.raises(InvalidInputError, match=message):
        await ActionJournal(StorageBucket(str(tmp_path)), "actions").read_new_records()


@parametrize_unknown_fields
async def test_journal_skips_only_unknown_record(tmp_path, unknown_fields):
    lines = encode_action("first"), encode_action("unknown", **unknown_fields), encode_action("last")
    write_journal_segment(tmp_path, 1, *lines)
    records = await ActionJournal(StorageBucket(str(tmp_path)), "actions").read_new_records()
    assert [record.body.id for record in records] == ["first", "last"]


async def test_journal_compaction_keeps_unknown_records_until_expiry(tmp_path):
    recent_line = encode_action("recent", RETENTION_S, phase="future")
    for sequence_number in range(1, 202):
        write_journal_segment(tmp_path, sequence_number, encode_action("expired", 0.0, phase="future"), recent_line)
    await ActionJournal(StorageBucket(str(tmp_path)), "actions").prune_segments(RETENTION_S + 1)
    (segment_path,) = (tmp_path / "actions").iterdir()
    assert segment_path.read_bytes().splitlines()[1:] == [recent_line]


@parametrize_unknown_fields
async def test_kafka_driver_skips_only_unknown_record(unknown_fields):
    """The driver is never opened, so it connects to no broker."""
    driver = KafkaDriver([build_service(SpyProcessor)], Settings(), KafkaOptions("127.0.0.1:1"), 1)
    driver.runners[0].offsets[Topic.ACTIONS, 0] = 0
    lines = encode_action("first"), encode_action("unknown", **unknown_fields), encode_action("last")
    messages = [SimpleNamespace(offset=index, key=None, value=line, headers=()) for index, line in enumerate(lines)]
    try:
        driver._on_messages((Topic.ACTIONS, 0), messages)
    finally:
        await driver.reader.close()
        await driver._writer.close()
    assert [record.body.id for record in get_processors(driver, SpyProcessor)[0].records] == ["first", "last"]


def test_replay_and_explain_skip_unknown_records_with_one_warning(tmp_path):
    header, *lines = gzip.decompress(SKEWED_RECORDING.read_bytes()).splitlines()
    pod_record = next(record for record in map(json.loads, lines) if record["body"]["type"] == "Pod")
    unknown_lines = [
        json.dumps(pod_record | {"body": pod_record["body"] | fields}).encode()
        for fields in ({"resize": "Future"}, {"type": "Future"})
    ]
    (path := tmp_path / "unknown.jsonl").write_bytes(b"\n".join([header, lines[0], *unknown_lines, *lines[1:]]))
    for command in (["replay"], ["explain", "case-a/web", "--recording"]):
        exit_code, stdout, stderr = run_cli_in_process(*command, path, "-o", "json")
        assert (exit_code, stdout) == run_cli_in_process(*command, SKEWED_RECORDING, "-o", "json")[:2]
        assert (exit_code, json.loads(stderr)["line"]) == (0, 3)


@pytest.mark.parametrize(
    "unknown_fields",
    [{"type": "Future"}, {"raised": [{"container": "app", "resource": "gpu", "field": "limits", "expires_s": 1.0}]}],
    ids=["type", "resource"],
)
def test_snapshot_skips_only_unknown_baseline(unknown_fields):
    baseline = {"type": "Baseline", "workload": WORKLOAD}
    snapshot = build_snapshot(baseline, baseline | unknown_fields, baseline)
    assert restore_model(snapshot, "adaptive", 1.0)[1] == {"shop"}
    assert json.loads(msgspec.json.encode(restore_baselines(snapshot))) == [baseline, baseline]


def test_snapshot_rejects_malformed_baseline():
    with pytest.raises(InvalidInputError, match="the snapshot is corrupt"):
        restore_baselines(build_snapshot({"type": "Baseline", "workload": 1}))
