"""Buffers that speak DLPack."""

import math
from typing import Any

from allfold import _core
from allfold._devices import CPU, LEGACY_STREAM, choose_stream, device_name
from allfold._errors import InvalidArgumentError
from allfold._views import View, check_contiguous, element_code, read_only, wrong_device

VERSION = (1, 0)
HOST, CUDA, PINNED, MANAGED = 1, 2, 3, 13
_READ_ONLY, _COPIED = 1, 2

#: DLPack's kind and bits for each type.
TYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (32, 64, 128)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e5m2": (12, 8),
}
_NAMES = {(*layout, 1): name for name, layout in TYPES.items()}


def describe_dlpack(buffer: Any, name: str, writable: bool, device: int, stream: object) -> View:
    kind, index = buffer.__dlpack_device__()
    on_gpu = kind in (CUDA, MANAGED)
    found = index if on_gpu else CPU
    if not on_gpu and kind not in (HOST, PINNED):
        raise wrong_device(name, f"{index} of DLPack kind {int(kind)}", device)
    if found != device and kind != PINNED:
        raise wrong_device(name, device_name(found), device)

    handle = choose_stream(stream, device) if on_gpu else None
    try:
        capsule = _export(buffer, handle)
        address, shape, strides, layout, flags = _core.read_dlpack(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{name} cannot be exported through DLPack: {error}") from error

    code = element_code(name, _NAMES.get(layout, f"DLPack type {layout}"))
    check_contiguous(name, shape, strides, 1)
    if writable and (_says_read_only(buffer) if flags is None else flags & (_READ_ONLY | _COPIED)):
        raise read_only(name, buffer)
    return address, math.prod(shape) * layout[1] // 8, code, handle, capsule


def _export(buffer: Any, handle: int | None) -> object:
    """The producer orders its pending work before what follows on the stream."""
    on_stream = {} if handle is None else {"stream": handle or LEGACY_STREAM}
    try:
        return buffer.__dlpack__(max_version=VERSION, **on_stream)
    except TypeError:
        return buffer.__dlpack__(**on_stream)


def _says_read_only(buffer: Any) -> bool:
    """Old capsules have no flags, but an immutable array, such as JAX's, says so in other ways."""
    for ask in (
        lambda: buffer.__cuda_array_interface__["data"][1],
        lambda: memoryview(buffer).readonly,
    ):
        try:
            return bool(ask())
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
            continue
    return type(buffer).__module__.startswith("jax")
