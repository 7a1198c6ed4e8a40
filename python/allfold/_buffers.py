"""Finds the memory behind an array of any framework, or says what is wrong with it."""

import math
import sys
from collections.abc import Callable
from typing import Any

from allfold import _core
from allfold._devices import CPU, cupy_stream, device_name, stream_handle, torch_stream
from allfold._dlpack import describe_dlpack
from allfold._errors import InvalidArgumentError
from allfold._views import View, check_contiguous, element_code, read_only, strided, wrong_device

Describer = Callable[[Any, str, bool, int, object], View]

#: How to read each type of object that has been met.
describers: dict[type, Describer] = {}


def describe(buffer: Any, name: str, writable: bool, device: int, stream: object) -> View:
    """The argument `name` of a call on `device`, whose `stream` argument may be None."""
    describer = describers.get(type(buffer)) or _find_describer(buffer)
    return describer(buffer, name, writable, device, stream)


def _find_describer(buffer: object) -> Describer:
    for module, type_name, describer in (
        ("numpy", "ndarray", _describe_numpy),
        ("torch", "Tensor", _describe_torch),
        ("cupy", "ndarray", _describe_cupy),
    ):
        if isinstance(buffer, getattr(sys.modules.get(module), type_name, ())):
            describers[type(buffer)] = describer
            return describer
    if hasattr(buffer, "__dlpack__"):
        return describe_dlpack
    if hasattr(buffer, "__cuda_array_interface__"):
        return _describe_cuda_array
    return _describe_host_memory


def _describe_numpy(array: Any, name: str, writable: bool, device: int, stream: object) -> View:
    if device != CPU:
        raise wrong_device(name, "cpu", device)
    code = element_code(name, array.dtype)
    if not array.flags.c_contiguous:
        raise strided(name, array.shape, array.strides)
    if writable and not array.flags.writeable:
        raise read_only(name, array)
    # From now on, the extension module reads such arrays by itself.
    _core.numpy_types.add(type(array))
    _core.codes_by_dtype[array.dtype] = code
    return array.ctypes.data, array.nbytes, code, None, array


def _describe_torch(tensor: Any, name: str, writable: bool, device: int, stream: object) -> View:
    code = _core.codes_by_dtype.get(tensor.dtype)
    if code is None:
        code = element_code(name, tensor.dtype)
        # The extension module does not look for a lazy conjugate.
        if code < _core.COMPLEX:
            _core.codes_by_dtype[tensor.dtype] = code
    if device == CPU:
        handle = None
        if not tensor.is_cpu:
            raise wrong_device(name, tensor.device, device)
        _core.torch_types.add(type(tensor))
    else:
        handle = _stream_for_tensor(tensor, name, device, stream)
    try:
        address, size, contiguous = tensor.data_ptr(), tensor.nbytes, tensor.is_contiguous()
    except RuntimeError as error:
        raise InvalidArgumentError(f"{name} is not a plain, dense tensor: {error}") from error
    if not contiguous:
        raise strided(name, tensor.shape, tensor.stride())
    if tensor.is_neg() or (code >= _core.COMPLEX and tensor.is_conj()):
        raise InvalidArgumentError(
            f"{name} is a lazily negated or conjugated tensor: use resolve_neg() or resolve_conj()"
        )
    return address, size, code, handle, tensor


def _stream_for_tensor(tensor: Any, name: str, device: int, stream: object) -> int:
    if tensor.is_cuda and tensor.get_device() == device:
        if isinstance(stream, sys.modules["torch"].cuda.Stream):
            # Or torch could reuse the memory of a dropped tensor before the call has run.
            tensor.record_stream(stream)
    elif not (tensor.is_cpu and tensor.is_pinned()):
        raise wrong_device(name, tensor.device, device)
    return torch_stream(device) if stream is None else stream_handle(stream)


def _describe_cupy(array: Any, name: str, writable: bool, device: int, stream: object) -> View:
    if array.data.device_id != device:
        raise wrong_device(name, device_name(array.data.device_id), device)
    code = _core.codes_by_dtype.get(array.dtype)
    if code is None:
        code = _core.codes_by_dtype[array.dtype] = element_code(name, array.dtype)
    if not array.flags.c_contiguous:
        raise strided(name, array.shape, array.strides)
    handle = cupy_stream(device) if stream is None else stream_handle(stream)
    return array.data.ptr, array.nbytes, code, handle, array


def _describe_cuda_array(
    array: Any, name: str, writable: bool, device: int, stream: object
) -> View:
    """The interface does not say which GPU holds the memory; the library checks that."""
    import numpy as np

    if device == CPU:
        raise wrong_device(name, "cuda", device)
    fields = array.__cuda_array_interface__
    dtype = np.dtype(fields["typestr"])
    code = element_code(name, dtype)
    check_contiguous(name, fields["shape"], fields.get("strides"), dtype.itemsize)
    address, is_read_only = fields["data"]
    if writable and is_read_only:
        raise read_only(name, array)
    if fields.get("mask") is not None:
        raise InvalidArgumentError(f"{name} is a masked {type(array).__name__}")
    chosen = fields.get("stream") if stream is None else stream
    handle = None if chosen is None else stream_handle(chosen)
    return address, math.prod(fields["shape"]) * dtype.itemsize, code, handle, array


def _describe_host_memory(buffer: Any, name: str, writable: bool, device: int, _: object) -> View:
    import numpy as np

    try:
        memory = memoryview(buffer)
        array = np.asarray(memory)
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"{name} is of type {type(buffer).__name__}, not an array, a tensor or a buffer"
        ) from None
    if writable and memory.readonly:
        raise read_only(name, buffer)
    return _describe_numpy(array, name, writable, device, None)
