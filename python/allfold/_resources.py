"""What a communicator hands out: registrations and pre-multiplied sums."""

import numbers
import sys
from typing import Any, TypeVar

from allfold import _core
from allfold._buffers import describe
from allfold._errors import InvalidArgumentError, UsageError
from allfold._limits import show, to_float
from allfold._types import ELEMENT_CODES, DataType, dtype_name

_Self = TypeVar("_Self", bound="_Resource")


class _Resource:
    def __init__(self, held: tuple[Any, ...]) -> None:
        self._held: tuple[Any, ...] | None = held

    @property
    def is_valid(self) -> bool:
        """False once closed."""
        return self._held is not None

    def close(self) -> None:
        """Releases it. Closing it again does nothing."""
        self._held = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class RegisteredBufferHandle(_Resource):
    """Keeps a buffer registered, and alive, until it is closed or its communicator is destroyed."""

    def __init__(self, rank: _core.CommunicatorHandle, device: int, buffer: Any) -> None:
        address, self._size, _, _, owner = describe(buffer, "buffer", False, device, None)
        super().__init__((owner, rank.register_buffer(address, self._size, owner)))

    @property
    def size(self) -> int:
        """In bytes."""
        return self._size


class RegisteredWindowHandle(RegisteredBufferHandle):
    """What `register_window` returns. To Allfold, a window is a registered buffer."""


class CustomRedOp(_Resource):
    """A pre-multiplied sum, from `Communicator.create_pre_mul_sum`. Pass it as `op`."""

    def __init__(self, scalar: Any, datatype: object, device: int) -> None:
        wanted = None if datatype is None else DataType(datatype)  # type: ignore[arg-type]
        self._code = None if wanted is None else ELEMENT_CODES[dtype_name(wanted)]
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(scalar, numpy.ndarray | numpy.generic):
            if scalar.size != 1:
                raise InvalidArgumentError(f"scalar has {scalar.size} elements, not 1")
            scalar = scalar.item()
        if isinstance(scalar, numbers.Real):
            to_float("scalar", scalar)
            super().__init__((_rounded(scalar, wanted), None))
        else:
            super().__init__(self._in_memory(scalar, device))

    def _in_memory(self, scalar: Any, device: int) -> tuple[int, object]:
        address, size, code, _, owner = describe(scalar, "scalar", False, device, None)
        name = _type_name(code)
        if code >= _core.COMPLEX or self._code not in (None, code):
            raise InvalidArgumentError(f"scalar holds {name}, which is not real, or not datatype")
        if size != DataType(name).itemsize:  # type: ignore[arg-type]
            raise InvalidArgumentError(f"scalar has {size} bytes, not one {name}")
        self._code = code
        return address, owner


def _type_name(code: int) -> str:
    return next(name for name, known in ELEMENT_CODES.items() if known == code)


def _rounded(scalar: Any, datatype: DataType | None) -> int | float:
    if datatype is not None and "float" in dtype_name(datatype):
        return float(datatype.numpy_dtype.type(float(scalar)))
    return int(scalar) if isinstance(scalar, numbers.Integral) else float(scalar)


def describe_op(op: object, code: int) -> tuple[int | float, object]:
    """For a call on elements of `code`: the scalar and None, or its address and its owner."""
    if not isinstance(op, CustomRedOp):
        raise InvalidArgumentError(f"op is {show(op)}, not an allfold.Op or a pre-multiplied sum")
    if op._held is None:
        raise UsageError("op has been closed")
    if op._code is not None and op._code != code:
        raise InvalidArgumentError(
            f"op was made for {_type_name(op._code)}, but sendbuf holds {_type_name(code)}"
        )
    scalar, owner = op._held
    if owner is None and isinstance(scalar, int) and not -(1 << 63) <= scalar < 1 << 63:
        # Integers wrap, so only the low 64 bits count.
        wrapped = (scalar + (1 << 63)) % (1 << 64) - (1 << 63)
        return (float(scalar) if "float" in _type_name(code) else wrapped), None
    return scalar, owner
