"""Operators and element types. Those that NCCL has carry NCCL's numbers."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any

from allfold import _core
from allfold._errors import InvalidArgumentError

if TYPE_CHECKING:
    import numpy as np


class Op(enum.IntEnum):
    """A reduction operator. The bitwise ones are for integers and bool."""

    SUM = 0
    PROD = 1
    MAX = 2
    MIN = 3
    AVG = 4
    BAND = 5
    BOR = 6
    BXOR = 7


class DataType(enum.IntEnum):
    """An element type. `DataType(dtype)` converts a NumPy or torch dtype, or its name."""

    INT8 = CHAR = 0
    UINT8 = 1
    INT32 = INT = 2
    UINT32 = 3
    INT64 = 4
    UINT64 = 5
    FLOAT16 = HALF = 6
    FLOAT32 = FLOAT = 7
    FLOAT64 = DOUBLE = 8
    BFLOAT16 = 9
    FLOAT8E4M3 = 10
    FLOAT8E5M2 = 11
    BOOL = 12
    INT16 = 13
    UINT16 = 14

    @classmethod
    def _missing_(cls, value: object) -> DataType:
        name = str(value).removeprefix("torch.")
        if name not in _BY_NAME:
            try:
                name = _numpy_dtype(value).name
            except TypeError:
                name = ""
        if name not in _BY_NAME:
            raise InvalidArgumentError(f"{value!r} is not one of the types {', '.join(_BY_NAME)}")
        return _BY_NAME[name]

    @property
    def itemsize(self) -> int:
        """Bytes in one element."""
        return self.numpy_dtype.itemsize

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        """NumPy's type, from ml_dtypes for bfloat16 and float8."""
        return _numpy_dtype(dtype_name(self))


def _numpy_dtype(value: Any) -> np.dtype[Any]:
    # Imported late, so that the launcher starts quickly and without NumPy's threads.
    import ml_dtypes  # noqa: F401 (it teaches NumPy its names)
    import numpy as np

    dtype: np.dtype[Any] = np.dtype(value)
    return dtype


def dtype_name(datatype: DataType) -> str:
    """The name that NumPy and torch share."""
    return datatype.name.lower().replace("8e4m3", "8_e4m3fn").replace("8e5m2", "8_e5m2")


_BY_NAME = {dtype_name(datatype): datatype for datatype in DataType}

#: How the extension module numbers each type, by `dtype_name`.
ELEMENT_CODES = {name: _core.TYPE_NAMES.index(name.removesuffix("fn")) for name in _BY_NAME}
ELEMENT_CODES |= {
    f"complex{2 * bits}": ELEMENT_CODES[f"float{bits}"] + _core.COMPLEX for bits in (16, 32, 64)
}
