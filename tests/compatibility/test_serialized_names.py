"""Every name that release 0.1.0 stored, printed or accepted still exists. New names may be added."""

import pytest

from tests.compatibility import serialized_names
from tests.compatibility.serialized_names import COLLECTORS, read_release_lines


def find_missing_lines(name, actual_lines):
    return sorted(set(read_release_lines(name)).difference(actual_lines))


@pytest.fixture(scope="module")
def replay_outputs():
    return serialized_names.collect_replay_outputs()


@pytest.mark.parametrize("name", COLLECTORS)
def test_released_names_exist(name):
    assert find_missing_lines(name, COLLECTORS[name]()) == []


def test_released_codes_reasons_and_annotations_are_string_constants():
    assert find_missing_lines("string-constants", serialized_names.list_string_constants()) == []


def test_array_encoded_fields_keep_indexes():
    """Only the index of such a field is stored, so it may be renamed, but no released name may move."""

    def parse_indexes(lines):
        fields = (line.replace("] ", "[").rsplit("[", 2) for line in lines)
        return {(path, name): index for path, index, name in fields}

    expected = parse_indexes(read_release_lines("array-fields"))
    actual = parse_indexes(serialized_names.list_array_fields())
    assert {key: actual.get(key, index) for key, index in expected.items()} == expected


def test_replay_explain_and_console_keep_output_keys(replay_outputs):
    keys, _ = replay_outputs
    assert find_missing_lines("replay-outputs", keys) == []


def test_example_recording_replays_to_released_decisions(replay_outputs):
    _, decisions = replay_outputs
    # The release did not steer these two soft moves, so they had no phase in which admission confirms the steering.
    added_phases = ["prepared evict web-79dd9499dd-x9f7w", "prepared evict web-79dd9499dd-vmj76"]
    assert [line for line in decisions if line in added_phases] == added_phases
    assert [line for line in decisions if line not in added_phases] == read_release_lines("zone-outage-decisions")
