"""The durability of a recording file."""

import pytest

from tests.support.api_builders import build_record
from tests.support.fake_processors import (
    build_usage,
)
from trimtab.errors import InvalidInputError
from trimtab.settings import Settings
from trimtab.stream.recording import Recording, RecordingWriter


def test_flushed_recording_is_readable_and_never_overwritten(tmp_path):
    path = tmp_path / "incident.jsonl.gz"
    writer = RecordingWriter(path, Settings(rebalance=True))
    writer.write(build_record(build_usage("web-0")))
    writer.flush()
    recording = Recording(path)
    assert (list(recording.iter_records()), recording.is_truncated) == ([build_record(build_usage("web-0"))], True)
    assert recording.header.settings.rebalance
    writer.close()
    with pytest.raises(InvalidInputError, match="exists already"):
        RecordingWriter(path, Settings())
