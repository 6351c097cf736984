"""Extracts the heap size that a container declares. Only the number leaves this module, as env may have secrets."""

import re
from typing import NamedTuple

from msgspec import Raw

from trimtab.kube.conversion.common import ApiStruct, decode_json_as
from trimtab.units import MIB

# Searched in undecoded JSON, so that most containers' env, command and args are never decoded.
_HEAP_KEYWORD = re.compile(rb"(?i)-Xm[xs]|heap|MaxRAM|MEMLIMIT|old.space|_OPT|JVM|JAVA|limits\.memory")
_JVM_OPTION = re.compile(r"(?:-Xm[xs]|MaxHeapSize=)[\"']?(\d{1,20}(?![\d$]))?([kKmMgGtT]?)")
_GO_OPTION = re.compile(r"GOMEMLIMIT=(?![\"']?off)[\"']?(\d{1,20}(?![\d$]))?([KMGT]?)")
_NODE_OPTION = re.compile(r"--max[-_]old[-_]space[-_]size[= ][\"']?(\d{1,20}(?![\d$]))?()")
_LIMIT_FRACTION_OPTION = re.compile(r"MaxRAM(?:Percentage|Fraction)|old[-_]space[-_]size[-_]percentage|AUTOMEMLIMIT=")
_HEAP_VARIABLE_NAME = re.compile(r"(?i)GOMEMLIMIT|NODE_OPTIONS|HEAP|XMX|JVM|(?:JAVA|CATALINA)\w*_(?:OPT|ARG|FLAG|MEM)")
_VARIABLE_REFERENCE = re.compile(r"\$[({]?(\w+)[)}]?")
_UNIT_BYTES = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_MAX_HEAP_BYTES = 2**50
_MAX_SUBSTITUTION_LENGTH = 32  # A size is short; the bound keeps references from multiplying the text.


class DeclaredHeap(NamedTuple):
    size_bytes: int = 0  # The largest size that is stated as a number; 0 if there is none.
    is_unknown: bool = False  # A heap is a fraction of the memory limit, or its size is not in the pod spec.


class _ResourceFieldSelector(ApiStruct):
    resource: str = ""


class _ValueSource(ApiStruct):
    resource_field_ref: _ResourceFieldSelector | None = None


class _EnvVar(ApiStruct):
    name: str = ""
    value: str | int | float = ""
    value_from: _ValueSource | None = None


def parse_declared_heap(env: Raw, command: Raw, args: Raw) -> DeclaredHeap:
    """Read the JVM, Go and Node.js heap options from a container's undecoded `env`, `command` and `args`."""
    if not _HEAP_KEYWORD.search(b"".join((env, command, args))):
        return DeclaredHeap()
    variables = decode_json_as(env, list[_EnvVar] | None) or []  # type: ignore[arg-type]
    values = {variable.name: str(variable.value) for variable in variables if variable.value_from is None}
    words = [str(word) for part in (command, args) for word in decode_json_as(part, list[object] | None) or ()]  # type: ignore[arg-type]
    text = "\n".join((*(f"{name}={value}" for name, value in values.items() if value), " ".join(words)))
    short_values = {name: value for name, value in values.items() if len(value) <= _MAX_SUBSTITUTION_LENGTH}
    text = _VARIABLE_REFERENCE.sub(lambda match: short_values.get(match[1], match[0]), text)

    sizes_bytes = [
        int(digits) * _UNIT_BYTES.get(unit.lower(), default_unit_bytes) if digits else None
        for option, default_unit_bytes in ((_JVM_OPTION, 1), (_GO_OPTION, 1), (_NODE_OPTION, MIB))
        for digits, unit in option.findall(text)
    ]
    return DeclaredHeap(
        min(max(filter(None, sizes_bytes), default=0), _MAX_HEAP_BYTES),
        None in sizes_bytes
        or bool(_LIMIT_FRACTION_OPTION.search(text))
        or any(map(_may_set_heap_indirectly, variables)),
    )


def _may_set_heap_indirectly(variable: _EnvVar) -> bool:
    if (source := variable.value_from) is None:
        return False
    reads_memory_limit = source.resource_field_ref and source.resource_field_ref.resource == "limits.memory"
    return bool(reads_memory_limit or _HEAP_VARIABLE_NAME.search(variable.name))
