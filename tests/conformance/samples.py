"""Inputs that are hard to reduce, from integer arithmetic alone, so that they never change."""

import functools

import ml_dtypes
import numpy as np

from conformance import oracle


def random_words(count: int, *keys: int) -> np.ndarray:
    """`count` well-mixed 64-bit words; each tuple of keys gives its own."""
    words = np.arange(1, count + 1, dtype=np.uint64)
    for key in (*keys, 0):
        words = (words + np.uint64(key)) * np.uint64(0x9E3779B97F4A7C15)
        words ^= words >> np.uint64(29)
        words *= np.uint64(0xBF58476D1CE4E5B9)
        words ^= words >> np.uint64(32)
    return words


def _draw(count: int, limit: int, *keys: int) -> np.ndarray:
    return (random_words(count, *keys) % np.uint64(limit)).astype(np.int64)


class _FloatMaker:
    """Assembles floats of one type from their fields."""

    def __init__(self, dtype: np.dtype, count: int):
        info = ml_dtypes.finfo(dtype)
        self.count = count
        self.mantissa_bits = info.nmant
        self.sign = np.uint64(1 << info.nexp + info.nmant)
        self.top = 2**info.nexp - 1
        self.bias = self.top // 2

    def between(self, low: int, high: int, *keys: int) -> np.ndarray:
        """Any sign and mantissa, and an exponent field from `low` to `high`."""
        exponents = low + _draw(self.count, high - low + 1, *keys, 1)
        rest = random_words(self.count, *keys, 2) & (
            self.sign | np.uint64(2**self.mantissa_bits - 1)
        )
        return rest | exponents.astype(np.uint64) << np.uint64(self.mantissa_bits)

    def specials(self, *keys: int) -> np.ndarray:
        """Zeros, ones, the extremes, infinities and NaNs, of either sign."""
        top = self.top << self.mantissa_bits
        one = self.bias << self.mantissa_bits
        codes = [
            0,
            0,
            0,
            1,
            one,
            one,
            top - 1,
            top,
            top + 1,
            int(self.sign) - 2,
            int(self.sign) - 1,
        ]
        chosen = np.array(codes, np.uint64)[_draw(self.count, len(codes), *keys, 3)]
        return chosen | random_words(self.count, *keys, 4) & self.sign

    def cancelling(self, ranks: int, rank: int, seed: int) -> np.ndarray:
        """Two ranks hold a large value and its negative, and the rest hold values that it absorbs.
        Which of those survive depends on the order of the additions."""
        span = min(self.bias, (max(self.mantissa_bits, 23) + 5) // 2)
        large = self.between(self.bias + span - 2, self.bias + span, seed, 5)
        small = self.between(self.bias - span, self.bias - span + 8, seed, rank, 6)
        first = _draw(self.count, ranks, seed, 7)
        second = (first + 1 + _draw(self.count, max(ranks - 1, 1), seed, 8)) % ranks
        return np.select([first == rank, second == rank], [large, large ^ self.sign], small)


def _float_bits(dtype, ranks, rank, count, seed):
    make = _FloatMaker(dtype, count)
    kinds = [
        make.cancelling(ranks, rank, seed),
        make.between(make.bias - 1, make.bias, seed, rank, 9),
        make.cancelling(ranks, rank, seed + 1),
        make.between(0, 1, seed, rank, 10),
        make.between(make.top - 2, make.top - 1, seed, rank, 11),
        make.between(0, make.top, seed, rank, 12),
        make.specials(seed, rank),
    ]
    return np.choose(_draw(count, len(kinds), seed, 13), kinds)


def _integer_bits(dtype, rank, count, seed):
    words = random_words(count, seed, rank, 14)
    near_zero = (_draw(count, 9, seed, rank, 15) - 4).astype(np.uint64)
    near_limit = near_zero + np.uint64(1 << 8 * dtype.itemsize - 1)
    return np.choose(
        _draw(count, 4, seed, 16), [words, words | np.uint64(1), near_zero, near_limit]
    )


def _bool_bits(rank, count, seed):
    """Any byte but 0 is true. Some elements are true on no rank, and some on all."""
    is_true = _draw(count, 4, seed, rank, 17) < _draw(count, 5, seed, 18)
    return is_true * (1 << _draw(count, 8, seed, rank, 19))


def inputs(type_name: str, ranks: int, count: int, seed: int = 0) -> list[np.ndarray]:
    """One array for each rank."""
    dtype = oracle.DTYPES[type_name]

    def make(rank):
        if type_name == "bool":
            return _bool_bits(rank, count, seed)
        if type_name in oracle.INTEGERS:
            return _integer_bits(dtype, rank, count, seed)
        return _float_bits(dtype, ranks, rank, count, seed)

    return [make(rank).astype(f"u{dtype.itemsize}").view(dtype) for rank in range(ranks)]


#: It is prime, so that repeating the rows puts each kind at every place.
ROW_KINDS = 11


def _row_bits(dtype, ranks, rank, length, row):
    make = _FloatMaker(dtype, length)
    bias, keys = make.bias, (row, rank)
    ordinary = functools.partial(make.between, bias - 6, bias + 2, *keys, 20)

    def but_one(values, codes):
        """One element of one rank differs."""
        if rank == row // ROW_KINDS % ranks:
            values[_draw(1, length, row, 21)] = codes
        return values

    infinity = make.top << make.mantissa_bits
    kinds = [
        ordinary,
        # A running sum that has met the large square would drop the small ones.
        lambda: but_one(
            make.between(bias - 9, bias - 7, *keys, 22), bias + 6 << make.mantissa_bits
        ),
        lambda: make.cancelling(ranks, rank, row) if rank < ranks and ranks > 1 else ordinary(),
        lambda: make.between(bias - 1, bias, *keys, 23),
        lambda: ordinary() & make.sign,
        lambda: make.between(0, 0, *keys, 24),
        lambda: but_one(ordinary(), infinity + 1 | int(make.sign)),
        lambda: but_one(ordinary(), infinity),
        # Outside float16, these squares overflow, and the next ones are subnormal.
        lambda: make.between(make.top - 6, make.top - 5, *keys, 25),
        lambda: make.between(max(bias - 76, 0), max(bias - 66, 2), *keys, 26),
        lambda: make.specials(*keys),
    ]
    return kinds[row % ROW_KINDS]()


def rows(type_name: str, ranks: int, count: int, length: int) -> list[np.ndarray]:
    """One array of `count` rows for each rank, and a last one for the residual.

    The first four kinds of row have ordinary results. Then come zeros, subnormals, a NaN, an
    infinity, large values, small ones, and all the special values.
    """
    dtype = oracle.DTYPES[type_name]
    codes = [
        [_row_bits(dtype, ranks, rank, length, row) for row in range(count)]
        for rank in range(ranks + 1)
    ]
    return list(np.array(codes).astype(f"u{dtype.itemsize}").view(dtype))


def weight(type_name: str, length: int) -> np.ndarray:
    """Finite values, of which a few are subnormal or a zero of either sign."""
    dtype = oracle.DTYPES[type_name]
    make = _FloatMaker(dtype, length)
    usual = make.between(make.bias - 3, make.bias + 1, 27)
    kinds = _draw(length, 32, 28)
    codes = np.select([kinds == 0, kinds == 1], [usual & make.sign, make.between(0, 0, 29)], usual)
    return codes.astype(f"u{dtype.itemsize}").view(dtype)


def scalars(type_name: str, ranks: int) -> list[float]:
    """Each rank's factor for the pre-multiplied sum. No float's is exact in its accumulator."""
    wholes = [(3 + 2 * rank) * (-1) ** rank for rank in range(ranks)]
    if type_name in oracle.FLOATS:
        return [whole / 7.3 for whole in wholes]
    return [abs(whole) if type_name.startswith("u") else whole for whole in wholes]
