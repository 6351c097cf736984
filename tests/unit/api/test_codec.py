"""Encoding and decoding of records."""

import contextlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.api_builders import build_record
from tests.support.fake_processors import build_usage
from trimtab.api import codec
from trimtab.api.records import Tombstone
from trimtab.api.topics import Topic, get_record_address
from trimtab.errors import InvalidInputError
from trimtab.stream.kafka.dead_letters import DeadLetterReporter

SAMPLE_LINES = (Path(__file__).parents[2] / "data" / "records-v1.jsonl").read_bytes().splitlines()


def test_version_1_records_round_trip():
    records = [codec.decode_record(line) for line in SAMPLE_LINES]
    assert [codec.decode_record(codec.encode_record(record)) for record in records] == records
    assert {"Pod", "Gone", "Usage", "Recommendation", "Violation", "Proposal", "Action", "Ack"} <= {
        record.body.__struct_config__.tag for record in records
    }


def test_unknown_field_is_ignored():
    data = codec.encode_record(build_record(build_usage("web-0")))
    assert codec.decode_record(data.replace(b'"pods"', b'"unknown":1,"pods"')) == build_record(build_usage("web-0"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"version":2,"body":"quite different"}', "has version 2"),
        (codec.encode_record(build_record(build_usage("web-0"))).replace(b'["web-0"]', b"[]"), "differ in length"),
        (codec.encode_record(build_record(Tombstone("objects", "", "key"))), "does not accept tombstones"),
        (b'{"unknown":' + b"[" * 100_000, "not a Trimtab record"),
        (b"\xff", "not a Trimtab record"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_record_error_names_cause(data, cause):
    with pytest.raises(InvalidInputError, match=cause):
        codec.decode_record(data)


@settings(max_examples=300)
@given(st.sampled_from(SAMPLE_LINES), st.floats(0, 1), st.integers(0, 20), st.binary(max_size=4))
def test_corrupted_record_is_rejected_or_has_address(line, position_fraction, deleted_count, inserted_bytes):
    offset = int(position_fraction * len(line))
    with contextlib.suppress(InvalidInputError):
        assert (
            get_record_address(
                codec.decode_record(line[:offset] + inserted_bytes + line[offset + deleted_count :]).body
            ).topic
            in Topic
        )


def test_dead_letter_limit_exempts_lost_records():
    reporter, topic_partition = DeadLetterReporter(), (Topic.OBJECTS, 0)
    published = []
    for offset in range(1000):
        reporter.report_unreadable_record(topic_partition, offset, "broken", b"x" * 100_000)
        published += reporter.pop_pending_letters(now_s=offset / 100)
    assert len(published) == 100
    assert len(published[0].value_base64) < 25_000
    reporter.report_lost_record(topic_partition, "Pod", 11.0)
    reporter.report_lost_record(topic_partition, "Pod", 12.0)
    assert [letter.offset for letter in reporter.pop_pending_letters(12.0)] == [-1]
