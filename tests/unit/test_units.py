"""Properties of the parsers for quantities and durations."""

import math
from contextlib import suppress
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trimtab.errors import InvalidInputError
from trimtab.units import (
    format_cpu,
    format_memory,
    parse_amount,
    parse_duration_s,
    parse_measurement,
    parse_millicores,
    parse_quantity,
)

EXAMPLE_LIMIT = settings(max_examples=60)
SUFFIX_FACTORS = {
    "": 1,
    "n": "1e-9",
    "u": "1e-6",
    "m": "1e-3",
    "k": 1000,
    "G": 10**9,
    "E": 10**18,
    "e3": 1000,
    "E-2": "0.01",
}
SUFFIX_FACTORS |= {"Ki": 2**10, "Mi": 2**20, "Ei": 2**60}


@EXAMPLE_LIMIT
@given(st.decimals(-(10**6), 10**6, places=4), st.sampled_from(sorted(SUFFIX_FACTORS)))
def test_quantity_is_scaled_by_suffix_and_rounded_up(number, suffix):
    text, value = f"{number:f}{suffix}", Fraction(number) * Fraction(SUFFIX_FACTORS[suffix])
    assert parse_quantity(text) == value
    assert (parse_amount(text), parse_millicores(text)) == (math.ceil(value), math.ceil(value * 1000))
    assert parse_measurement(text, 1000) == float(value * 1000)


@EXAMPLE_LIMIT
@given(st.integers(0, 2**50), st.sampled_from([1, 1000, 2**10, 2**20]))
def test_formatted_quantity_round_trips(number, scale):
    assert parse_millicores(format_cpu(number * scale)) == parse_amount(format_memory(number * scale)) == number * scale


@EXAMPLE_LIMIT
@given(st.lists(st.tuples(st.integers(0, 999), st.sampled_from([("h", 3600), ("m", 60), ("ms", 0.001)])), min_size=1))
def test_duration_sums_components(parts):
    text = "".join(f"{number}{unit}" for number, (unit, _) in parts)
    assert parse_duration_s(text) == pytest.approx(sum(number * unit_s for number, (_, unit_s) in parts))


@pytest.mark.parametrize("parse", [parse_quantity, parse_duration_s])
@EXAMPLE_LIMIT
@given(st.text("0123456789.+-eEimMsh ,=!()<an\n\N{ARABIC-INDIC DIGIT ONE}", max_size=12))
def test_arbitrary_text_parses_or_raises_invalid_input(parse, text):
    with suppress(InvalidInputError):
        assert parse(text) == parse(f" {text} ")


@pytest.mark.parametrize(
    ("parse", "texts"),
    [
        (parse_quantity, ["", ".", "1MB", "1 Mi", "1mi", "1,5", "1e999", "nan", "1_000"]),
        (parse_duration_s, ["", "30", "-1s", "1h 30m", "1x", "s"]),
    ],
)
def test_malformed_text_is_rejected(parse, texts):
    for text in texts:
        with pytest.raises(InvalidInputError):
            parse(text)
