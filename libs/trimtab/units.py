"""Kubernetes quantities and Go durations, to and from numbers."""

import math
import re
from fractions import Fraction
from functools import lru_cache

from trimtab.errors import InvalidInputError

MIB = 2**20
GIB = 2**30
HOUR_S = 3600
DAY_S = 24 * HOUR_S

_BINARY_FACTORS = {suffix: 1024**power for power, suffix in enumerate(("Ki", "Mi", "Gi", "Ti", "Pi", "Ei"), start=1)}
_DECIMAL_SUFFIXES = ("n", "u", "m", "", "k", "M", "G", "T", "P", "E")
_FACTORS = {
    suffix: Fraction(1000) ** power for power, suffix in enumerate(_DECIMAL_SUFFIXES, start=-3)
} | _BINARY_FACTORS
_FACTOR_RATIOS = {suffix: factor.as_integer_ratio() for suffix, factor in _FACTORS.items()}
_NUMBER = r"(?:[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})"
_QUANTITY = re.compile(rf"([+-]?{_NUMBER})(?:[eE]([+-]?[0-9]{{1,2}})|([KMGTPE]i|[numkMGTPE]?))")
_INTEGER_QUANTITY = re.compile(r"([0-9]{1,40})(n|Ki|Mi|u|m|)")
_DURATION_PART = re.compile(rf"({_NUMBER})(ns|us|µs|ms|s|m|h|d)")
_UNIT_S = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": HOUR_S, "d": DAY_S}


def _parse_ratio(text: str | float) -> tuple[int, int]:
    """Return a numerator and a denominator, since a `Fraction` for each usage sample would be ten times slower."""
    if match := _INTEGER_QUANTITY.fullmatch(str(text)):  # The form of every sample from metrics-server.
        scale_numerator, scale_denominator = _FACTOR_RATIOS[match[2]]
        return int(match[1]) * scale_numerator, scale_denominator
    match = _QUANTITY.fullmatch(str(text).strip())
    if match is None:
        raise InvalidInputError(f"{text!r} is not a quantity such as 250m, 2 or 512Mi")
    number, exponent, suffix = match.groups()
    integer_digits, _, fraction_digits = number.partition(".")
    scale_numerator, scale_denominator = (
        (Fraction(10) ** int(exponent)).as_integer_ratio() if exponent else _FACTOR_RATIOS[suffix]
    )
    return int(integer_digits + fraction_digits) * scale_numerator, scale_denominator * 10 ** len(fraction_digits)


def parse_quantity(text: str | float) -> Fraction:
    """Return the exact value of a quantity such as `250m`, `1.5Gi` or `1e3`."""
    return Fraction(*_parse_ratio(text))


def parse_measurement(text: str | float, per_unit: int = 1) -> float:
    """Return the unrounded value of `text`, such as `1234567n`, times `per_unit` (1000 for millicores)."""
    numerator, denominator = _parse_ratio(text)
    return numerator * per_unit / denominator


@lru_cache(maxsize=8192)
def parse_millicores(text: str | float) -> int:
    """Return the CPU quantity `text` in millicores, rounded up as in Kubernetes."""
    return math.ceil(parse_quantity(text) * 1000)


@lru_cache(maxsize=8192)
def parse_amount(text: str | float) -> int:
    """Return the non-CPU quantity `text` in bytes or units, rounded up as in Kubernetes."""
    return math.ceil(parse_quantity(text))


def format_cpu(millicores: int) -> str:
    """Return the canonical quantity, such as `250m` or `2`."""
    return f"{millicores}m" if millicores % 1000 else str(millicores // 1000)


def append_core_unit(quantity: str) -> str:
    """Return the CPU `quantity` for a sentence, in which a bare number has no unit: `250m`, `1 core`, `2 cores`."""
    return quantity if quantity.endswith("m") else f"{quantity} {'core' if quantity == '1' else 'cores'}"


def format_memory(size_bytes: int) -> str:
    """Return the exact quantity: `250Mi` if a binary unit divides `size_bytes`, else plain bytes."""
    for suffix, scale in reversed(_BINARY_FACTORS.items()):
        if size_bytes and size_bytes % scale == 0:
            return f"{size_bytes // scale}{suffix}"
    return str(size_bytes)


def format_rounded_memory(size_bytes: float) -> str:
    """Return a rounded size for display, such as `308Mi` or `1.5Gi`."""
    if abs(size_bytes) >= GIB:
        return f"{size_bytes / GIB:.1f}".removesuffix(".0") + "Gi"
    return f"{size_bytes / MIB:.0f}Mi"


def parse_duration_s(text: str) -> float:
    """Return the seconds in a Go duration such as `30s` or `1h30m`. The extra unit `d` is 24 hours."""
    text = text.strip()
    if text != "0" and (not text or _DURATION_PART.sub("", text)):
        raise InvalidInputError(f"{text!r} is not a duration such as 30s, 5m or 1h30m")
    return float(sum(float(number) * _UNIT_S[unit] for number, unit in _DURATION_PART.findall(text)))


def format_duration(duration_s: float) -> str:
    """Return a rounded duration for display, such as `45s`, `12m`, `3h` or `2d`."""
    for unit in ("d", "h", "m"):
        if duration_s >= 2 * _UNIT_S[unit]:
            return f"{duration_s / _UNIT_S[unit]:.0f}{unit}"
    return f"{duration_s:.0f}s"
