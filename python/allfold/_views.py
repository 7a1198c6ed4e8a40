"""What every kind of buffer is reduced to, and the reasons for refusing one."""

from collections.abc import Sequence
from typing import TypeAlias

from allfold import _core
from allfold._devices import device_name
from allfold._errors import InvalidArgumentError
from allfold._types import ELEMENT_CODES

#: Address, bytes, element code, the stream that the call belongs on (None for no preference), and
#: the object that keeps the memory alive.
View: TypeAlias = tuple[int, int, int, int | None, object]


def element_code(name: str, dtype: object) -> int:
    """`dtype` prints as NumPy's or torch's do."""
    code = ELEMENT_CODES.get(str(dtype).removeprefix("torch."))
    if code is None:
        raise InvalidArgumentError(f"{name} holds {dtype}, not one of {', '.join(ELEMENT_CODES)}")
    return code


def wrong_device(name: str, found: object, device: int) -> InvalidArgumentError:
    message = f"{name} is on device {found}, but must be on {device_name(device)}"
    if str(found).startswith("cuda") and not _core.built_with_cuda():
        message += ": this Allfold was built without CUDA"
    return InvalidArgumentError(message)


def strided(name: str, shape: Sequence[int], strides: Sequence[int]) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{name} is not C-contiguous: it has shape {tuple(shape)} and strides {tuple(strides)}"
    )


def read_only(name: str, buffer: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is a read-only {type(buffer).__name__}")


def check_contiguous(
    name: str, shape: Sequence[int], strides: Sequence[int] | None, unit: int
) -> None:
    """`unit` is the stride from one element to the next."""
    if strides is None or 0 in shape:
        return
    expected = unit
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            raise strided(name, shape, strides)
        expected *= size
