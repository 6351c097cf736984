"""Reads the output of `kubectl get -o json` or `-o yaml`, and of `kubectl cluster-info dump`."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Raw

from trimtab.api.annotations import UNREADABLE
from trimtab.api.objects import KubeObject
from trimtab.errors import InvalidInputError
from trimtab.files.reader import MAX_OBJECT_VALUES, estimate_value_count, get_display_name, read_utf8
from trimtab.kube.cluster_info import NAMESPACE_MARKER_KIND, remove_container_logs
from trimtab.kube.conversion import convert_raw_object, is_relevant_object, is_supported_kind
from trimtab.kube.conversion.common import RawObject
from trimtab.kube.kinds import API_RESOURCES
from trimtab.units import GIB

MAX_DUMP_BYTES = 4 * GIB  # 150,000 large pods, indented and with their managed fields, total about 3 GiB
MAX_OBJECTS = 1_000_000  # Per file, lists included.
_MAX_WARNINGS = 20
_JSON_START = re.compile(rb'\s*(\[\s*)?(\{\s*["}]|\])')
_EMPTY_ARRAY = re.compile(rb"\s*\[\s*\]\s*")
_ERROR_POSITION = re.compile(r" \(byte ([0-9]+)\)")
_KINDS_BY_LOWERCASE_NAME = {kind.lower(): kind for kind in API_RESOURCES}

DecodedT = TypeVar("DecodedT")
LineLocator = Callable[[Raw], int]


@dataclass
class ClusterDump:
    objects: list[KubeObject] = field(default_factory=list)
    kinds: set[str] = field(default_factory=set)  # also those of typed lists that were empty
    warnings: list[str] = field(default_factory=list)  # about objects that a placeholder replaces
    cluster_info_namespace_count: int = 0  # of `kubectl cluster-info dump`, which omits many kinds
    includes_status_details: bool = False  # Whether every pod is read with its `status_details`.

    def warn_if_unreadable(self, item: KubeObject, format_location: Callable[[], str] = str) -> None:
        if UNREADABLE in item.annotations and len(self.warnings) < _MAX_WARNINGS:
            name = "/".join(filter(None, (item.namespace, item.name)))
            self.warnings.append(
                f"{format_location()}{item.kind} {name} cannot be read: {item.annotations[UNREADABLE]}"
            )


class _ObjectLimitError(Exception):
    """Not a `ValueError`, which msgspec would report as a validation failure."""


@dataclass
class _ObjectCounter:
    """Aborts decoding at `MAX_OBJECTS`, since msgspec checks a list's length only after building the list."""

    count: int = 0

    def run_decoder(self, decode: Callable[[bytes], DecodedT], data: bytes) -> DecodedT:
        _active_counter.set(self)
        return decode(data)

    def count_object(self) -> None:
        self.count += 1
        if self.count > MAX_OBJECTS:
            raise _ObjectLimitError


_active_counter: ContextVar[_ObjectCounter] = ContextVar("active_counter")


class _DumpEntry(RawObject):
    items: "list[_DumpEntry] | None" = None

    def __post_init__(self) -> None:
        _active_counter.get().count_object()


_decoder: msgspec.json.Decoder[_DumpEntry | list[_DumpEntry]] = msgspec.json.Decoder(_DumpEntry | list[_DumpEntry])
_item_decoder = msgspec.json.Decoder(_DumpEntry)
# An empty array contains no object to count, so a series of them would be unbounded.
_series_decoder: msgspec.json.Decoder[_DumpEntry | list[_DumpEntry]] = msgspec.json.Decoder(
    _DumpEntry | Annotated[list[_DumpEntry], msgspec.Meta(min_length=1)]
)


def read_dump(paths: Iterable[str | Path], *, includes_status_details: bool = False) -> ClusterDump:
    """Read the files at `paths`, where `-` is standard input. Of duplicate objects, the last one is kept."""
    dump = ClusterDump(includes_status_details=includes_status_details)
    objects_by_key: dict[tuple[str, str, str], KubeObject] = {}
    for path in paths:
        file_name = get_display_name(path)
        try:
            remove_logs = partial(remove_container_logs, file_name=file_name)
            for item in _iter_file_objects(read_utf8(path, MAX_DUMP_BYTES, remove_logs), file_name, dump):
                objects_by_key[item.kind, item.namespace, item.name] = item
        except _ObjectLimitError as error:
            raise InvalidInputError(f"{file_name} has more than the limit of {MAX_OBJECTS:,} objects") from error
        except RecursionError as error:
            raise InvalidInputError(f"{file_name} is nested far deeper than any Kubernetes object") from error
        except MemoryError as error:
            raise InvalidInputError(f"{file_name} is too large for the available memory") from error
    dump.objects = list(objects_by_key.values())
    return dump


def _iter_file_objects(data: bytes, file_name: str, dump: ClusterDump) -> Iterator[KubeObject]:
    documents = (
        _iter_json_documents(data, file_name) if _JSON_START.match(data) else _iter_yaml_documents(data, file_name)
    )
    is_empty = True
    for document, get_line_number in documents:
        is_empty = False
        for entry in document if isinstance(document, list) else [document]:
            yield from _EntryReader(file_name, get_line_number, dump).iter_objects(entry, "")
    if is_empty:
        raise InvalidInputError(f"{file_name} is empty; expected the output of kubectl get -o json or -o yaml")


@dataclass
class _EntryReader:
    file_name: str
    get_line_number: LineLocator
    dump: ClusterDump

    def iter_objects(self, entry: _DumpEntry, implied_kind: str) -> Iterator[KubeObject]:
        kind = entry.kind or implied_kind
        if kind.endswith("List") or (entry.items is not None and not kind):
            self.dump.cluster_info_namespace_count += kind == NAMESPACE_MARKER_KIND
            # The API's own lists, such as a PodList, do not repeat the kind in each item.
            item_kind = kind.removesuffix("List")
            if is_supported_kind(item_kind, entry.api_version):
                self.dump.kinds.add(item_kind)
            for item in entry.items or ():
                item.api_version = item.api_version or (entry.api_version if item_kind else "")
                yield from self.iter_objects(item, item_kind)
        elif not kind:
            raise InvalidInputError(f"{self._format_location(entry)}this has no kind, so it is not a Kubernetes object")
        elif is_supported_kind(kind, entry.api_version) and is_relevant_object(
            converted := self._convert_entry(entry, kind)
        ):
            self.dump.kinds.add(kind)
            yield converted
        elif (intended_kind := _find_intended_kind(kind)) and is_supported_kind(intended_kind, entry.api_version):
            raise InvalidInputError(
                f"{self._format_location(entry)}there is no kind {kind!r}; did you mean {intended_kind}?"
            )

    def _convert_entry(self, entry: _DumpEntry, kind: str) -> KubeObject:
        parts = entry.metadata, entry.spec, entry.status, entry.value
        is_large = sum(map(len, parts)) > MAX_OBJECT_VALUES
        if is_large and sum(estimate_value_count(memoryview(part)) for part in parts) > MAX_OBJECT_VALUES:
            raise InvalidInputError(
                f"{self._format_location(entry)}a {kind} has more than the limit of {MAX_OBJECT_VALUES:,} values"
            )
        try:
            converted = convert_raw_object(kind, entry, includes_status_details=self.dump.includes_status_details)
        except InvalidInputError as error:
            raise InvalidInputError(f"{self._format_location(entry)}{error}") from error
        if not converted.name:
            raise InvalidInputError(f"{self._format_location(entry)}a {kind} object has no name")
        if converted.annotations:
            self.dump.warn_if_unreadable(converted, lambda: self._format_location(entry))
        if not converted.uid and kind == "Pod":  # Views identify pods by UID.
            return msgspec.structs.replace(converted, uid=f"{converted.namespace}/{converted.name}")
        return converted

    def _format_location(self, entry: _DumpEntry) -> str:
        return f"{self.file_name}, line {self.get_line_number(entry.metadata)}: "


def _find_intended_kind(kind: str) -> str | None:
    """Correct a misspelling such as `node`. Skipping it as an unsupported kind would yield a wrong plan."""
    intended_kind = _KINDS_BY_LOWERCASE_NAME.get(re.sub(r"\W", "", unicodedata.normalize("NFKC", kind)).lower())
    return intended_kind if intended_kind != kind else None


def _iter_json_documents(data: bytes, file_name: str) -> Iterator[tuple[_DumpEntry | list[_DumpEntry], LineLocator]]:
    def get_line_at_offset(position: int) -> int:
        return data.count(b"\n", 0, max(position, 0)) + 1

    # Despite its name, `decode_lines` takes any series of JSON values.
    decode_series = (_decoder if _EMPTY_ARRAY.fullmatch(data) else _series_decoder).decode_lines
    try:
        documents = _ObjectCounter().run_decoder(decode_series, data)
    except msgspec.ValidationError as error:
        raise InvalidInputError(f"{file_name} does not contain Kubernetes objects: {error}") from error
    except msgspec.DecodeError as error:
        position = _ERROR_POSITION.search(str(error))
        line = get_line_at_offset(int(position[1]) if position else len(data.rstrip()))
        cause = _ERROR_POSITION.sub("", str(error)) if position else "the file is truncated"
        raise InvalidInputError(f"{file_name}, line {line}: {cause}") from error
    for document in documents:
        yield document, lambda metadata: get_line_at_offset(data.find(metadata))


def _iter_yaml_documents(data: bytes, file_name: str) -> Iterator[tuple[_DumpEntry | list[_DumpEntry], LineLocator]]:
    from trimtab.files.safe_yaml import load_documents  # Imported lazily, since JSON input does not need it.

    item_counter, document_counter = _ObjectCounter(), _ObjectCounter()

    def decode_json(
        counter: _ObjectCounter, decoder: "msgspec.json.Decoder[DecodedT]", text: bytes, line: int
    ) -> DecodedT:
        try:
            return counter.run_decoder(decoder.decode, text)
        except msgspec.ValidationError as error:
            raise InvalidInputError(
                f"{file_name}, line {line}: expected the output of kubectl get -o json or -o yaml ({error})"
            ) from error

    def convert_item(content: object, line: int) -> Raw:
        """Validate an item before the next is parsed, and keep it as JSON, which is far smaller than `content`."""
        text = msgspec.json.encode(content)
        decode_json(item_counter, _item_decoder, text, line)
        return Raw(text)

    for content, first_line in load_documents(data, file_name, convert_item):

        def get_line_number(metadata: Raw, first_line: int = first_line) -> int:
            return _find_name_line(data, msgspec.json.decode(metadata)) or first_line

        yield decode_json(document_counter, _decoder, msgspec.json.encode(content), first_line), get_line_number


def _find_name_line(data: bytes, metadata: object) -> int | None:
    """Return the number of the first line of the YAML text `data` that has the name in `metadata`."""
    if not isinstance(metadata, dict) or "name" not in metadata:
        return None
    name_match = re.search(rb"""name: ["']?%b["']?\s""" % re.escape(str(metadata["name"]).encode()), data)
    return data.count(b"\n", 0, name_match.start()) + 1 if name_match else None
