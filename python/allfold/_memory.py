"""Memory from Allfold's allocator, which other ranks read in place."""

from __future__ import annotations

import operator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from allfold import _core, _dlpack
from allfold._buffers import describe, describers
from allfold._devices import CPU, Device, choose_stream, to_device
from allfold._errors import InvalidArgumentError, UsageError
from allfold._limits import show
from allfold._types import ELEMENT_CODES, DataType, dtype_name
from allfold._views import View, wrong_device

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


class Buffer:
    """A flat array that `mem_alloc` made. Pass it to any call, or view it in a framework.

    `numpy.asarray`, `torch.from_dlpack` and `cupy.from_dlpack` share its memory and keep it alive.
    """

    def __init__(
        self, memory: _core.Memory, offset: int, size: int, dtype: DataType, device: Device
    ) -> None:
        self._memory: _core.Memory | None = memory
        self._offset = offset
        self._address = memory.address() + offset
        self._size = size
        self._dtype = dtype
        self._code = ELEMENT_CODES[dtype_name(dtype)]
        self._device = device
        self._index = device.device_id

    @property
    def size(self) -> int:
        """In bytes."""
        return self._size

    @property
    def dtype(self) -> DataType:
        return self._dtype

    @property
    def device(self) -> Device:
        return self._device

    @property
    def device_id(self) -> int:
        """The GPU's index; -1 for the CPU."""
        return self._index

    @property
    def handle(self) -> int:
        """The address of the first byte."""
        self._open()
        return self._address

    def view(
        self, dtype: DataType | DTypeLike, count: int | None = None, offset: int = 0
    ) -> Buffer:
        """`count` elements of `dtype` (by default, all that follow) from byte `offset` on."""
        datatype = DataType(dtype)  # type: ignore[arg-type]
        width = datatype.itemsize
        if not 0 <= _size("offset", offset) <= self._size or (self._offset + offset) % width:
            raise InvalidArgumentError(
                f"offset is {offset}, not a multiple of {width} within {self._size} bytes"
            )
        room = self._size - offset
        size = room if count is None else _size("count", count) * width
        if size > room or size % width:
            raise InvalidArgumentError(
                f"count is {count}, but {room} bytes hold {room / width:g} × {dtype_name(datatype)}"
            )
        return Buffer(self._open(), self._offset + int(offset), size, datatype, self._device)

    def copy_from(self, source: Any, *, stream: object = None) -> None:
        """Fills the buffer from a host array of as many bytes, after the work on `stream`."""
        address, _keep = self._host_side(source, "source", writable=False)
        _core.copy(self.handle, address, self._size, self._stream(stream))

    def copy_to(self, target: Any, *, stream: object = None) -> None:
        """Fills a host array of as many bytes, after the work on `stream`."""
        address, _keep = self._host_side(target, "target", writable=True)
        _core.copy(address, self.handle, self._size, self._stream(stream))

    def close(self) -> None:
        """Frees the memory, as soon as no view, array or running call uses it."""
        self._memory = None

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        import numpy as np

        if self._index != CPU:
            raise wrong_device("a buffer that NumPy views", self._device, CPU)
        # NumPy refuses a null address, even for no bytes.
        data = (self._address or id(self), False)
        fields = {"version": 3, "shape": (self._size,), "typestr": "|u1", "data": data}
        owner = SimpleNamespace(__array_interface__=fields, memory=self._open())
        array = np.asarray(owner).view(self._dtype.numpy_dtype)
        return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_dlpack.HOST, 0) if self._index == CPU else (_dlpack.CUDA, self._index)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.__dlpack_device__()
        if copy or dl_device not in (None, device):
            raise BufferError("an allfold.Buffer is exported in place only")
        versioned = max_version is not None and max_version >= _dlpack.VERSION
        count = self._size // self._dtype.itemsize
        layout = _dlpack.TYPES[dtype_name(self._dtype)]
        return self._open().export_dlpack(self._address, count, layout, device, versioned)

    def __repr__(self) -> str:
        state = "freed" if self._memory is None else f"on {self._device}"
        return f"<allfold.Buffer: {self._size} bytes of {dtype_name(self._dtype)}, {state}>"

    def _open(self, name: str = "the buffer") -> _core.Memory:
        if self._memory is None:
            raise UsageError(f"{name} has been freed")
        return self._memory

    def _stream(self, stream: object) -> int:
        return 0 if self._index == CPU else choose_stream(stream, self._index)

    def _host_side(self, array: Any, name: str, writable: bool) -> tuple[int, object]:
        address, size, _, _, owner = describe(array, name, writable, CPU, None)
        if size != self._size:
            raise InvalidArgumentError(f"{name} has {size} bytes, but the buffer has {self._size}")
        return address, owner

    def _describe(self, name: str, writable: bool, device: int, stream: object) -> View:
        if self._index != device:
            raise wrong_device(name, self._device, device)
        return self._address, self._size, self._code, None, self._open(name)


describers[Buffer] = Buffer._describe


def _size(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or not 0 <= value < 1 << 63:
        raise InvalidArgumentError(f"{name} is {show(value)}, not a non-negative 63-bit integer")
    return operator.index(value)


def mem_alloc(size: int, device: object = None) -> Buffer:
    """`size` uninitialised bytes on `device`: by default the current GPU, or else the CPU."""
    size, where = _size("size", size), to_device(device)
    return Buffer(_core.Memory.allocate(size, where), 0, size, DataType.UINT8, where)


def mem_free(buf: Buffer) -> None:
    """The same as `buf.close()`. Dropping the last reference frees it too."""
    if not isinstance(buf, Buffer):
        raise InvalidArgumentError(f"buf is of type {type(buf).__name__}, not from mem_alloc")
    buf.close()
