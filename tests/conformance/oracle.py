"""The rules of docs/numerics.md in NumPy and ml_dtypes, sharing no code with the library."""

from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

INTEGERS = tuple(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u"))
DTYPES = {
    "bool": np.dtype(bool),
    **{name: np.dtype(name) for name in INTEGERS},
    "float8_e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "float8_e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float32": np.dtype(np.float32),
    "float64": np.dtype(np.float64),
}
FLOATS = tuple(name for name in DTYPES if "float" in name)
BITWISE = ("bit_and", "bit_or", "bit_xor")
OPS = ("sum", "prod", "min", "max", "avg", "premul_sum", *BITWISE)

Combine = Callable[[np.ndarray, np.ndarray], np.ndarray]
Fold = Callable[[Sequence[np.ndarray], Combine], np.ndarray]


def ops_for(type_name: str) -> tuple[str, ...]:
    """The operators that are defined on a type."""
    if type_name == "bool":
        return tuple(op for op in OPS if op not in ("avg", "premul_sum"))
    return tuple(op for op in OPS if type_name in INTEGERS or op not in BITWISE)


PAIRS = tuple((type_name, op) for type_name in DTYPES for op in ops_for(type_name))


def bits(array: np.ndarray) -> np.ndarray:
    """The same memory as unsigned integers, which compare equal only if every bit is."""
    return array.view(f"u{array.itemsize}")


def tree(values: Sequence[np.ndarray], combine: Combine) -> np.ndarray:
    """The contract's order."""
    if len(values) == 1:
        return values[0]
    half = 1 << (len(values) - 1).bit_length() - 1
    return combine(tree(values[:half], combine), tree(values[half:], combine))


def tree_of_rows(values: np.ndarray, combine: Combine) -> np.ndarray:
    """`tree`, much faster for the many rows of one array."""
    if len(values) & len(values) - 1:
        half = 1 << len(values).bit_length() - 1
        return combine(tree_of_rows(values[:half], combine), tree_of_rows(values[half:], combine))
    while len(values) > 1:
        values = combine(values[0::2], values[1::2])
    return values[0]


def reduce(
    inputs: Sequence[np.ndarray],
    op: str,
    scalars: Sequence[float] | None = None,
    fold: Fold = tree,
    output: np.dtype | None = None,
) -> np.ndarray:
    """What reducing `inputs`, one array for each rank or part, must give. `op` is one of OPS."""
    dtype = inputs[0].dtype
    output = dtype if output is None else output
    if len(inputs) == 1 and op != "premul_sum" and output == dtype:
        return inputs[0].copy()
    with np.errstate(all="ignore"):
        if dtype.kind == "b":
            return _reduce_bools(inputs, op, fold)
        if dtype.kind in "iu":
            return _reduce_integers(inputs, op, scalars, fold)
        return narrow(_reduce_floats(inputs, op, scalars, fold), output)


def narrow(wide: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounds an accumulator to `dtype`, saturating float8 and making each NaN canonical."""
    if dtype.itemsize == 1:
        largest = float(ml_dtypes.finfo(dtype).max)
        stays_infinite = np.isinf(wide) & (dtype == DTYPES["float8_e5m2"])
        wide = np.where(stays_infinite, wide, np.clip(wide, -largest, largest))
    with np.errstate(all="ignore"):
        result = wide.astype(dtype)
    bits(result)[np.isnan(wide)] = 2 ** (8 * dtype.itemsize - 1) - 1
    return result


def _reduce_bools(inputs, op, fold):
    if op == "bit_xor":
        combine = np.logical_xor
    else:
        combine = np.logical_or if op in ("sum", "max", "bit_or") else np.logical_and
    return fold([bits(values) != 0 for values in inputs], combine)


def _reduce_integers(inputs, op, scalars, fold):
    dtype = inputs[0].dtype
    if op == "premul_sum":
        factors = np.array([int(scalar) % 2**64 for scalar in scalars], np.uint64).astype(dtype)
        inputs = [values * factor for values, factor in zip(inputs, factors, strict=True)]
    combine = {
        "prod": np.multiply,
        "min": np.minimum,
        "max": np.maximum,
        "bit_and": np.bitwise_and,
        "bit_or": np.bitwise_or,
        "bit_xor": np.bitwise_xor,
    }.get(op, np.add)
    total = fold(inputs, combine)
    if op != "avg":
        return total
    wide = total.astype(f"{dtype.kind}8")
    ranks = wide.dtype.type(len(inputs))
    return ((wide - np.fmod(wide, ranks)) // ranks).astype(dtype)


def _reduce_floats(inputs, op, scalars, fold):
    accumulator = np.float64 if inputs[0].dtype == np.float64 else np.float32
    leaves = [values.astype(accumulator) for values in inputs]
    if op == "premul_sum":
        leaves = [leaf * accumulator(scalar) for leaf, scalar in zip(leaves, scalars, strict=True)]
    root = fold(leaves, {"prod": np.multiply, "min": _minimum, "max": _maximum}.get(op, np.add))
    return root / accumulator(len(inputs)) if op == "avg" else root


def _minimum(a, b):
    return np.where(np.isnan(a) | (a < b) | ((a == b) & np.signbit(a)), a, b)


def _maximum(a, b):
    return np.where(np.isnan(a) | (a > b) | ((a == b) & ~np.signbit(a)), a, b)


def rms_norm(
    inputs: Sequence[np.ndarray],
    weight: np.ndarray,
    eps: float,
    residual: np.ndarray | None = None,
    weight_offset: float = 0.0,
    fold: Callable[[np.ndarray, Combine], np.ndarray] = tree_of_rows,
) -> tuple[np.ndarray, np.ndarray]:
    """The output and the new residual, for inputs of shape (rows, len(weight)).

    `fold` gives the order of a row's squares.
    """
    single = np.float32
    summed = reduce(inputs, "sum", output=weight.dtype)
    with np.errstate(all="ignore"):
        if residual is not None:
            summed = narrow(summed.astype(single) + residual.astype(single), weight.dtype)
        wide = summed.astype(single)
        squares = fold((wide * wide).T, np.add)
        factor = single(1) / np.sqrt(squares / single(len(weight)) + single(eps))
        output = (wide * factor[:, None]) * (weight.astype(single) + single(weight_offset))
    return narrow(output, weight.dtype), summed


def row_scales(output: np.ndarray) -> np.ndarray:
    """The scale that makes each row of `output` fill the range of float8."""
    with np.errstate(all="ignore"):
        largest = np.abs(output.astype(np.float32)).max(axis=1)
        scales = np.maximum(largest / np.float32(448), np.float32(2**-126))
    return narrow(scales, scales.dtype)


def quantize(output: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """`output` as float8, with one float32 scale for all rows or one for each."""
    with np.errstate(all="ignore"):
        scaled = output.astype(np.float32) * (np.float32(1) / scales)[:, None]
    return narrow(scaled, DTYPES["float8_e4m3"])
