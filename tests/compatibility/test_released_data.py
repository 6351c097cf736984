"""A store and the recordings written by release 0.1.0 are read without loss."""

import gzip
import json
import shutil

import cramjam
import msgspec
import pytest

from tests.compatibility.serialized_names import DATA_DIRECTORY, EXAMPLE_RECORDING, SKEWED_RECORDING, read_release_lines
from tests.support.fake_processors import SpyProcessor, build_service, get_processors, run_driver
from trimtab.api import codec
from trimtab.settings import Settings
from trimtab.sizing.snapshot import restore_model, save_model
from trimtab.store.bucket import StorageBucket
from trimtab.stream.embedded import EmbeddedDriver
from trimtab.stream.recording import Recording, RecordingWriter
from trimtab_runtime import service_registry

STORE_DIRECTORY = DATA_DIRECTORY / "store-0.1.0"
SNAPSHOT_KEY_PREFIX = "default/recommender/0-of-1"


def read_newest_snapshot(store_directory):
    """Return the envelope header, the position header and the model."""
    envelope, position, model = max((store_directory / SNAPSHOT_KEY_PREFIX).iterdir()).read_bytes().split(b"\n", 2)
    return json.loads(envelope), json.loads(position), model


def decode_columns(model_bytes):
    snapshot = msgspec.msgpack.decode(model_bytes)
    return {
        f"{group} {table} {name}": (array["dtype"], array["shape"], bytes(cramjam.zstd.decompress(array["zstd"])))
        for group in ("series", "instances")
        for table, columns in snapshot[group].items()
        for name, array in columns.items()
    }


def decode_row_keys(model_bytes):
    return msgspec.msgpack.decode(cramjam.zstd.decompress(msgspec.msgpack.decode(model_bytes)["keys_zstd"]))


def select_fields(actual, expected):
    """Return `actual` without the object keys that `expected` lacks, at any depth."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: select_fields(value, expected[key]) for key, value in actual.items() if key in expected}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(select_fields, actual, expected))
    return actual


def assert_same_fields(actual_lines, expected_lines):
    actual, expected = list(map(json.loads, actual_lines)), list(map(json.loads, expected_lines))
    assert expected and select_fields(actual, expected) == expected


def test_released_snapshot_columns_load_with_values():
    """`Table.load` ignores a saved column that the table does not declare, so a rename would lose it silently."""
    *_, released_bytes = read_newest_snapshot(STORE_DIRECTORY)
    saved_bytes = save_model(*restore_model(released_bytes, "adaptive", 1.0))
    expected, actual = decode_columns(released_bytes), decode_columns(saved_bytes)

    schema = [f"{name} {dtype} {shape[1:]}" for name, (dtype, shape, _) in actual.items()]
    assert set(read_release_lines("snapshot-columns")).difference(schema) == set()
    # `cpu_limit` is reset on load, since a pod may have been resized after the save.
    assert [name for name in expected if actual.get(name) != expected[name]] == ["instances facts cpu_limit"]
    assert decode_row_keys(saved_bytes) == decode_row_keys(released_bytes)
    released_snapshot, saved_snapshot = msgspec.msgpack.decode(released_bytes), msgspec.msgpack.decode(saved_bytes)
    for key in released_snapshot.keys() - {"series", "instances", "keys_zstd"}:
        assert saved_snapshot[key] == released_snapshot[key]


async def test_embedded_driver_loads_released_store(tmp_path):
    store_directory = shutil.copytree(STORE_DIRECTORY, tmp_path / "store")
    recommender = service_registry.define_service("recommender", service_registry.ServiceDependencies())
    async with run_driver(
        EmbeddedDriver([recommender, build_service(SpyProcessor)], Settings(), StorageBucket(str(store_directory)))
    ) as driver:
        (spy,) = get_processors(driver, SpyProcessor)
        action_lines = [line for line in map(codec.encode_record, spy.records) if b'"type":"Action"' in line]

    segments = sorted((STORE_DIRECTORY / "default" / "actions").iterdir())
    assert_same_fields(action_lines, [line for path in segments for line in path.read_bytes().splitlines()[1:]])
    released_envelope, released_position, released_model = read_newest_snapshot(STORE_DIRECTORY)
    envelope, position, model = read_newest_snapshot(store_directory)
    assert envelope != released_envelope, "no new snapshot was saved"
    assert envelope.items() >= (released_envelope | {"crc32": envelope["crc32"]}).items()
    assert position.items() >= released_position.items()
    assert decode_row_keys(model) == decode_row_keys(released_model)


@pytest.mark.parametrize("path", [EXAMPLE_RECORDING, SKEWED_RECORDING], ids=lambda path: path.name)
def test_released_recording_round_trips(path, tmp_path):
    recording = Recording(path)
    writer = RecordingWriter(tmp_path / "copy.jsonl", recording.header.settings, recording.header.partition_count)
    for record in recording.iter_records():
        writer.write(record)
    writer.close()
    expected_lines = gzip.decompress(path.read_bytes()).splitlines()
    assert_same_fields((tmp_path / "copy.jsonl").read_bytes().splitlines(), expected_lines)


def test_released_sample_records_round_trip():
    lines = (DATA_DIRECTORY / "records-v1.jsonl").read_bytes().splitlines()
    assert_same_fields([codec.encode_record(codec.decode_record(line)) for line in lines], lines)
