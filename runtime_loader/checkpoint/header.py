"""The header of a safetensors file: eight bytes of length, then JSON that places each tensor in the rest."""

import math
from dataclasses import dataclass
from typing import TypeGuard

from runtime_loader.checkpoint.store import Store
from runtime_loader.errors import MpkcError
from runtime_loader.support.files import LFS_POINTER_PREFIX, parse_json, refuse_lfs_pointer

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_MAX_RANK = 32
_ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64"), 8),
}
_CURE = "Download or copy the file again."


@dataclass(frozen=True)
class TensorInfo:
    """`dtype` is spelt as in safetensors, such as "BF16". `file` is relative to the checkpoint."""

    dtype: str
    shape: tuple[int, ...]
    file: str


@dataclass(frozen=True)
class StoredTensor:
    """A tensor and its bytes, counted from the start of its file."""

    info: TensorInfo
    start: int
    stop: int


def read_header(store: Store, file: str) -> dict[str, StoredTensor]:
    """Every tensor in the file, each checked to lie inside it."""
    where = store.source.describe_file(file)
    opening, file_size = store.read_start(file, len(LFS_POINTER_PREFIX))
    refuse_lfs_pointer(opening, where)
    header_bytes = int.from_bytes(opening[:_LENGTH_BYTES], "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise MpkcError(f"{where} is not a safetensors file: it starts with {opening!r}. {_CURE}")
    data_start = _LENGTH_BYTES + header_bytes
    require_size(where, file_size, data_start)

    entries = parse_json(store.read_start(file, data_start).data[_LENGTH_BYTES:], f"The header of {where}")
    entries.pop("__metadata__", None)
    tensors = {}
    for name, entry in entries.items():
        try:
            tensors[name] = _parse_entry(entry, file, data_start)
        except ValueError as error:
            raise MpkcError(f"The header of {where} is malformed: tensor {name!r} {error}. {_CURE}") from error
    require_size(where, file_size, max((tensor.stop for tensor in tensors.values()), default=0))
    _refuse_overlaps(where, tensors)
    return tensors


def require_size(where: str, size: int, needed: int) -> None:
    if size < needed:
        raise MpkcError(f"{where} is cut short: it has {size:,} bytes and needs {needed:,}. {_CURE}")


def _parse_entry(entry: object, file: str, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, stop]}:
            if len(shape) > _MAX_RANK or not all(map(_is_size, shape)):
                raise ValueError("has an impossible shape")
            if not (_is_size(start) and _is_size(stop) and start <= stop):
                raise ValueError("has impossible offsets")
            if dtype in _ITEM_BYTES and stop - start != math.prod(shape) * _ITEM_BYTES[dtype]:
                raise ValueError(f"has {stop - start:,} bytes, which don't fit {dtype} {shape}")
            return StoredTensor(TensorInfo(dtype, tuple(shape), file), data_start + start, data_start + stop)
    raise ValueError("lacks a dtype, a shape or two offsets")


def _is_size(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 2**63


def _refuse_overlaps(where: str, tensors: dict[str, StoredTensor]) -> None:
    taken_until = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].start, item[1].stop)):
        if tensor.start < taken_until:
            raise MpkcError(f"The header of {where} is malformed: tensor {name!r} overlaps another. {_CURE}")
        taken_until = tensor.stop
