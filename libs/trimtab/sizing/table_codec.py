"""Encodes the columns of a `Table` for a snapshot, each compressed."""

from typing import Any

import cramjam
import msgspec
import numpy as np
from numpy.typing import NDArray

from trimtab.sizing.table import Table


class EncodedArray(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    zstd: bytes


def compress_bytes(data: Any) -> bytes:
    return bytes(cramjam.zstd.compress(data, level=1))


def encode_table(table: Table, row_count: int) -> dict[str, EncodedArray]:
    return {
        name: EncodedArray(array.dtype.str, array.shape, compress_bytes(array.reshape(-1).view(np.uint8)))
        for name, array in table.save(row_count).items()
    }


def decode_array(array: EncodedArray) -> NDArray[Any]:
    return np.frombuffer(memoryview(cramjam.zstd.decompress(array.zstd)), array.dtype).reshape(array.shape)
