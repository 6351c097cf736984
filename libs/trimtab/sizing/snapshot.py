"""Saves, restores and merges model snapshots: MessagePack with each column compressed."""

from collections.abc import Callable, Collection

import cramjam
import msgspec

from trimtab.api.codec import is_unknown_value_error
from trimtab.api.records import WorkloadBaseline
from trimtab.errors import InvalidInputError
from trimtab.sizing.algorithm import list_algorithm_names
from trimtab.sizing.model import InstanceKey, SeriesKey, SizingModel
from trimtab.sizing.table_codec import EncodedArray, compress_bytes, decode_array, encode_table

SNAPSHOT_VERSION = 1


class _SnapshotHeader(msgspec.Struct):
    version: int


class _SnapshotBaselines(_SnapshotHeader, kw_only=True):
    baselines: list[msgspec.Raw] = []  # Decoded individually, so that one with an unknown value can be skipped.


class _Snapshot(_SnapshotBaselines):
    algorithms: dict[str, int]  # Versions by name, the default algorithm first.
    keys_zstd: bytes
    series: dict[str, dict[str, EncodedArray]]
    instances: dict[str, dict[str, EncodedArray]]
    backfilled: list[str] = []


def save_model(
    model: SizingModel, backfilled_namespaces: set[str], baselines: Collection[WorkloadBaseline] = ()
) -> bytes:
    """Return a snapshot. `backfilled_namespaces` are those whose history has been read from Prometheus."""
    snapshot = _Snapshot(
        version=SNAPSHOT_VERSION,
        algorithms={name: model.algorithms[name].version for name in (model.default_algorithm, *model.algorithms)},
        keys_zstd=compress_bytes(msgspec.msgpack.encode((model.series.keys, model.instances.keys))),
        series={name: encode_table(table, len(model.series.keys)) for name, table in model.get_series_tables().items()},
        instances={
            name: encode_table(table, len(model.instances.keys)) for name, table in model.get_instance_tables().items()
        },
        backfilled=sorted(backfilled_namespaces),
        baselines=[msgspec.Raw(msgspec.msgpack.encode(baseline)) for baseline in baselines],
    )
    return msgspec.msgpack.encode(snapshot)


def restore_model(data: bytes, algorithm: str, safety: float) -> tuple[SizingModel, set[str]]:
    """Return the model in `data`, with `algorithm` as its default, and the backfilled namespaces.

    The saved algorithms stay in use beside `algorithm`, so that switching algorithms loses no history.
    """
    try:
        if (version := msgspec.msgpack.decode(data, type=_SnapshotHeader).version) > SNAPSHOT_VERSION:
            raise InvalidInputError(
                f"the snapshot has format version {version}, and this release reads up to {SNAPSHOT_VERSION}"
            )
        snapshot = msgspec.msgpack.decode(data, type=_Snapshot)
        model = _build_model(snapshot, safety)
    except (msgspec.DecodeError, cramjam.DecompressionError) as error:
        raise InvalidInputError(f"the snapshot is corrupt: {error}") from error
    model.get_or_add_algorithm(algorithm)
    model.default_algorithm = algorithm
    return model, set(snapshot.backfilled)


def restore_baselines(data: bytes) -> list[WorkloadBaseline]:
    """Read the baselines of a snapshot that `restore_model` has accepted.

    A baseline with an unknown enum value or type tag is skipped.
    """
    decoder, baselines = msgspec.msgpack.Decoder(WorkloadBaseline), []
    for encoded_baseline in msgspec.msgpack.decode(data, type=_SnapshotBaselines).baselines:
        try:
            baselines.append(decoder.decode(encoded_baseline))
        except msgspec.DecodeError as error:
            if not is_unknown_value_error(error):
                raise InvalidInputError(f"the snapshot is corrupt: invalid baseline: {error}") from error
    return baselines


def _build_model(snapshot: _Snapshot, safety: float) -> SizingModel:
    installed_names = [name for name in snapshot.algorithms if name in list_algorithm_names()]
    if not installed_names:
        raise InvalidInputError(
            f"the snapshot was made by the algorithm {next(iter(snapshot.algorithms))!r}; install it"
        )
    model = SizingModel(installed_names[0], safety)
    for name in installed_names:
        if (saved_version := snapshot.algorithms[name]) != (
            installed_version := model.get_or_add_algorithm(name).version
        ):
            raise InvalidInputError(
                f"the snapshot holds version {saved_version} of the algorithm {name!r}, "
                f"but the installed version is {installed_version}"
            )
    keys = cramjam.zstd.decompress(snapshot.keys_zstd)
    model.restore_keys(*msgspec.msgpack.decode(keys, type=tuple[list[SeriesKey | None], list[InstanceKey | None]]))
    for tables, columns in (
        (model.get_series_tables(), snapshot.series),
        (model.get_instance_tables(), snapshot.instances),
    ):
        for name, table in tables.items():
            for column, array in columns.get(name, {}).items():
                table.load({column: decode_array(array)})
    model.instance_metadata["cpu_limit"][:] = 0  # A pod may have been resized since.
    return model


def merge_models(target: SizingModel, source: SizingModel, includes_workload: Callable[[str], bool]) -> SizingModel:
    """Return `target` extended by the series of `source` whose workload key passes `includes_workload`.

    Either argument may be modified and returned. The result has the algorithms of both.
    """
    keys = [key for key in source.series.index_by_key if includes_workload(key[0])]
    if not target.series.index_by_key and len(keys) == len(source.series.index_by_key):
        return source
    for name in (*target.algorithms, *source.algorithms):
        target.get_or_add_algorithm(name)
        source.get_or_add_algorithm(name)
    target.replace_series(source, keys)
    # `replace_series` marks every series as imported, which would exclude it from a backfill.
    target.series_metadata.copy_rows(
        target.get_or_add_series(keys), source.series_metadata, source.get_or_add_series(keys)
    )
    return target
