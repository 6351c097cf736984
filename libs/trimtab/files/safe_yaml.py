"""Reads YAML into JSON's types, within limits.

PyYAML's own composer recurses without bound, expands aliases without bound and keeps a marked node for every scalar,
which uses about 50 times the file size in memory. So values are built directly from its parser's events.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from sys import intern
from typing import Any, NamedTuple

import yaml

from trimtab.errors import InvalidInputError
from trimtab.files.reader import MAX_OBJECT_VALUES

MAX_DEPTH = 100
MAX_ALIASED_BYTES = 16_000_000  # roughly what all the aliases of a file may add to it

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TYPED_TAGS = frozenset(f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float"))
_MAX_TYPED_LENGTH = 40
_MAX_SCHEMA_DEPTH = 12  # Exceeds the depth of every schema, so a deeper value is rejected or ignored anyway.


ItemConverter = Callable[[Any, int], Any]  # Takes an item's content and its first line.


class YamlDocument(NamedTuple):
    content: Any
    line_number: int


def load_documents(
    data: bytes | str, file_name: str, convert_item: ItemConverter | None = None, *, allow_duplicate_keys: bool = False
) -> Iterator[YamlDocument]:
    """Yield each non-empty document in `data`. Keys and dates remain strings.

    A duplicate key is an error, unless `allow_duplicate_keys` lets its last value win.

    With `convert_item`, each item of a top-level sequence or of an object's `items` is replaced by the result as soon
    as it is parsed, and `MAX_OBJECT_VALUES` applies to each item separately.
    """
    builder = _ValueBuilder(data, convert_item, allow_duplicate_keys)
    try:
        yield from builder.iter_documents()
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InvalidInputError(
            f"{file_name}, line {line_number}: {' '.join(filter(None, (error.problem, error.context)))}"
        ) from error
    except yaml.reader.ReaderError as error:
        text = data if isinstance(data, bytes) else data.encode()
        line_number = text.count(b"\n", 0, error.position) + 1
        raise InvalidInputError(f"{file_name}, line {line_number}: {error.reason}") from error


def remove_nulls(value: Any, depth: int = 0) -> Any:
    """Return `value` without the keys whose value is null, which Go's decoders treat as absent."""
    if depth > _MAX_SCHEMA_DEPTH:
        return value
    if isinstance(value, dict):
        return {key: remove_nulls(child, depth + 1) for key, child in value.items() if child is not None}
    return [remove_nulls(child, depth + 1) for child in value] if isinstance(value, list) else value


@lru_cache(maxsize=16384)
def _parse_plain_scalar(text: str) -> Any:
    tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, text, (True, False))
    if tag not in _TYPED_TAGS:
        return text
    try:
        return yaml.constructor.SafeConstructor().construct_object(yaml.ScalarNode(tag, text))
    except ValueError:
        return text


def _build_error(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


class _ValueBuilder:
    def __init__(self, data: bytes | str, convert_item: ItemConverter | None, allow_duplicate_keys: bool) -> None:
        self._allow_duplicate_keys = allow_duplicate_keys
        self._convert_item = convert_item
        self._value_count = 0  # in the object that is being parsed
        self._get_next_event: Any = _Loader(data).get_event
        self._anchors: dict[str, tuple[Any, int]] = {}  # each with its size once its own aliases are expanded
        self._aliased_bytes = 0

    def iter_documents(self) -> Iterator[YamlDocument]:
        while not isinstance(event := self._get_next_event(), yaml.StreamEndEvent):
            if (
                isinstance(event, yaml.NodeEvent)
                and (content := self._parse_object(event, 0, has_items=True)) is not None
            ):
                yield YamlDocument(content, event.start_mark.line + 1)  # type: ignore[union-attr]

    def _parse_object(self, event: Any, depth: int, has_items: bool = False) -> Any:
        outer_count, self._value_count = self._value_count, 0
        value = self._parse_value(event, depth, is_object=True, has_items=has_items)
        self._value_count = outer_count
        return value

    def _parse_value(self, event: Any, depth: int, is_object: bool = False, has_items: bool = False) -> Any:
        """Parse the node at `event`. `is_object` marks a document or an item, and `has_items` a sequence of items."""
        self._value_count += 1
        if self._value_count > MAX_OBJECT_VALUES:
            raise _build_error(event, f"an object has more than the limit of {MAX_OBJECT_VALUES:,} values")
        event_type, end_event, initial_aliased_bytes = type(event), event, self._aliased_bytes
        if event_type is yaml.ScalarEvent:
            value = event.value
            if event.implicit[0] and len(value) <= _MAX_TYPED_LENGTH:
                value = _parse_plain_scalar(value)
        elif event_type is yaml.AliasEvent:
            return self._resolve_alias(event)
        elif depth >= MAX_DEPTH:
            raise _build_error(event, f"nested deeper than the limit of {MAX_DEPTH} levels")
        elif event_type is yaml.MappingStartEvent:
            value, end_event = self._parse_mapping(depth + 1, is_object)
        else:
            value = []
            while type(end_event := self._get_next_event()) is not yaml.SequenceEndEvent:
                if has_items and self._convert_item:
                    value.append(
                        self._convert_item(self._parse_object(end_event, depth + 1), end_event.start_mark.line + 1)
                    )
                else:
                    value.append(self._parse_value(end_event, depth + 1))
        if event.anchor:
            source_bytes = end_event.end_mark.index - event.start_mark.index
            self._anchors[event.anchor] = value, source_bytes + self._aliased_bytes - initial_aliased_bytes
        return value

    def _parse_mapping(self, depth: int, is_object: bool) -> tuple[dict[str, Any], Any]:
        mapping: dict[str, Any] = {}
        while type(event := self._get_next_event()) is not yaml.MappingEndEvent:
            if type(event) is not yaml.ScalarEvent:
                raise _build_error(event, "a key must be plain text (is this a template that was not rendered?)")
            if event.value in mapping and not self._allow_duplicate_keys:
                raise _build_error(
                    event, f"the key {event.value[:60]!r} is repeated (is a --- missing between documents?)"
                )
            mapping[intern(event.value)] = self._parse_value(
                self._get_next_event(), depth, False, is_object and event.value == "items"
            )
        if "<<" in mapping:
            merge_sources = mapping.pop("<<")
            for defaults in merge_sources if isinstance(merge_sources, list) else [merge_sources]:
                if not isinstance(defaults, dict):
                    raise _build_error(event, "<< can merge only mappings")
                mapping = defaults | mapping
        return mapping, event

    def _resolve_alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _build_error(event, f"the alias *{event.anchor} refers to an undefined or enclosing anchor")
        value, size_bytes = self._anchors[event.anchor]
        self._aliased_bytes += size_bytes
        if self._aliased_bytes > MAX_ALIASED_BYTES:
            raise _build_error(event, f"aliases expand to more than the limit of {MAX_ALIASED_BYTES // 10**6} MB")
        return value
