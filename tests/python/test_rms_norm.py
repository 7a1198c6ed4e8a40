"""The arguments of `allreduce_rms_norm`. Its bits are tested in conformance/test_fused.py."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import allfold
from conformance import oracle

from .harness import cpu_ranks, failure_of, on_threads
from .test_arguments import ON_A_GPU, frozen, ones

FLOAT8, BFLOAT16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16


def arguments(rows=2, length=3, dtype=np.float32, **changes):
    buffers = {name: ones((rows, length), dtype) for name in ("sendbuf", "recvbuf", "residual")}
    return buffers | {"weight": ones(length, dtype)} | changes


def float8(**changes):
    return arguments(recvbuf=ones(6, FLOAT8), **changes)


def shifted(first, second):
    memory = ones(7)
    return arguments(**{first: memory[:6], second: memory[1:]})


# Each is followed by what its message must say.
REFUSED = [
    (arguments(recvbuf=ones(9)), "recvbuf has 9", "sendbuf has 6"),
    (arguments(weight=ones(4)), "sendbuf has 6", "whole rows", "4 of weight"),
    (arguments(weight=ones(0)), "weight has 0", "1 to 65536"),
    (arguments(1, 65537), "weight has 65537"),
    (arguments(residual=ones(3)), "residual has 3", "needs 6"),
    (arguments(residual=ones(0)), "residual has 0"),
    (arguments(dtype=np.float64), "sendbuf has type float64"),
    (arguments(dtype=np.int32), "sendbuf has type int32"),
    (arguments(dtype=FLOAT8, scale=1), "sendbuf has type float8_e4m3"),
    (arguments(dtype=np.complex64), "sendbuf holds complex"),
    (arguments(residual=ones(3, np.complex64)), "residual holds complex"),
    (arguments(dtype=BFLOAT16, weight=ones(3)), "weight has type float32", "bfloat16"),
    (arguments(dtype=BFLOAT16, residual=ones(6)), "residual has type float32", "bfloat16"),
    (arguments(recvbuf=ones(6, np.float16)), "recvbuf has type float16"),
    (arguments(recvbuf=ones(6, np.uint8), scale=1), "recvbuf has type uint8"),
    (arguments(recvbuf=ones(6, ml_dtypes.float8_e5m2), scale=1), "recvbuf has type float8_e5m2"),
    (arguments(weight=None), "weight", "None"),
    (arguments(weight=ones(6)[::2]), "weight", "strides"),
    (arguments(residual=frozen(ones(6))), "residual", "read-only"),
    (arguments(residual=ON_A_GPU), "residual", "cuda"),
    (arguments(weight=np.frombuffer(bytes(13), np.float32, 3, 1)), "weight", "align"),
    (shifted("sendbuf", "recvbuf"), "recvbuf at", "overlaps sendbuf", "in place"),
    (shifted("sendbuf", "residual"), "residual at", "overlaps sendbuf"),
    *((arguments(eps=eps), "eps is") for eps in (-1e-6, np.inf, np.nan, 1e39, None, "1e-6")),
    *((arguments(weight_offset=x), "weight_offset is") for x in (-np.inf, np.nan, 1j, 10**400)),
    *((float8(scale=x), "scale is") for x in (0, -1.0, np.inf, np.nan, 1e39, 2.0**-128, "1", [1])),
    (float8(), "needs scale or row_scales"),
    (float8(scale=1.0, row_scales=ones(2)), "scale and row_scales"),
    (arguments(scale=1.0), "scale is given", "float32"),
    (arguments(row_scales=ones(2)), "row_scales is given"),
    (float8(scale=ones(2)), "scale has 2", "needs 1"),
    (float8(scale=ones(1, np.float64)), "scale has type float64"),
    (float8(scale=ON_A_GPU), "scale", "cuda"),
    (float8(row_scales=ones(3)), "row_scales has 3", "needs 2"),
    (float8(row_scales=ones(2, BFLOAT16)), "row_scales has type bfloat16"),
    (float8(row_scales=frozen(ones(2))), "row_scales", "read-only"),
]


@pytest.mark.parametrize("case", REFUSED, ids=lambda case: case[1])
def test_a_bad_argument_is_named_and_nothing_is_written(case):
    bad, *words = case
    ranks = cpu_ranks(2)
    arrays = [value for value in bad.values() if isinstance(value, np.ndarray)]
    before = [array.tobytes() for array in arrays]
    # The second try meets whatever the first has cached.
    for _ in range(2):
        error = failure_of(ranks[0].allreduce_rms_norm, **bad)
        assert isinstance(error, allfold.InvalidArgumentError)
        assert all(word in str(error) for word in words), error
    assert [array.tobytes() for array in arrays] == before

    good = [arguments(), arguments()]
    on_threads(ranks, lambda comm: comm.allreduce_rms_norm(**good[comm.rank]))
    assert (good[0]["residual"] == 3).all()


@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        (
            arguments,
            lambda: arguments(3, 2),
            [
                "rank 0 passed all_reduce_rms_norm(2 × 3 × float32, eps 1e-06, residual), "
                "rank 2 passed all_reduce_rms_norm(3 × 2 × float32, eps 1e-06, residual)"
            ],
        ),
        (arguments, lambda: arguments(0), ["(0 × 3 ×"]),
        (lambda: arguments(0), lambda: arguments(0, 65536), ["(0 × 65536 ×"]),
        (arguments, lambda: arguments(100_000), ["(100000 × 3 ×"]),
        (lambda: arguments(dtype=np.float16), lambda: arguments(dtype=BFLOAT16), ["bfloat16"]),
        (arguments, lambda: arguments(eps=1e-5), ["eps 1e-06", "eps 1e-05"]),
        (arguments, lambda: arguments(eps=1.0000001e-6), ["eps 1.0000001e-06"]),
        (arguments, lambda: arguments(residual=None), [", residual", ", no residual"]),
        (arguments, lambda: arguments(weight_offset=1), ["weight_offset 1"]),
        (lambda: arguments(weight_offset=2), lambda: arguments(weight_offset=3), ["checksum"]),
        (arguments, lambda: float8(scale=1), ["float8 with a scale"]),
        (lambda: float8(scale=1), lambda: float8(scale=2), ["checksum of weight_offset and scale"]),
        (lambda: float8(scale=1), lambda: float8(scale=ones(1)), ["a scale in memory"]),
        (lambda: float8(scale=1), lambda: float8(row_scales=ones(2)), ["float8 with row_scales"]),
        (arguments, None, ["all_reduce_rms_norm(2 × 3 ×", "all_reduce(6 × float32, sum)"]),
    ],
)
def test_ranks_that_disagree_see_both_sides(usual, odd, words):
    def body(comm):
        make = odd if comm.rank == 2 else usual
        if make is None:
            return failure_of(comm.allreduce, ones(6), ones(6), allfold.SUM)
        passed = make()
        error = failure_of(comm.allreduce_rms_norm, **passed)
        assert all((passed[name] == 1).all() for name in ("sendbuf", "recvbuf"))
        assert passed["residual"] is None or (passed["residual"] == 1).all()
        return error

    for error in on_threads(3, body):
        assert isinstance(error, allfold.MismatchError)
        assert all(word in str(error) for word in words), error


@pytest.mark.parametrize(
    "scale", [0.25, np.float32(0.25), BFLOAT16(0.25), Fraction(1, 4), np.array(0.25, np.float32)]
)
def test_every_form_of_a_number(comm, scale):
    passed = float8(scale=scale, eps=np.float32(12), weight_offset=1)
    comm.allreduce_rms_norm(**passed)
    assert passed["recvbuf"].tolist() == [4] * 6


def test_a_group_keeps_the_arguments_alive_and_reads_the_scale_when_it_runs(comm):
    output, scale = np.zeros(1 << 16, FLOAT8), ones(1)
    with allfold.group(blocking=False) as request:
        size = output.size
        comm.allreduce_rms_norm(ones(size), output, ones(size), 0, ones(size), scale=scale)
        reused = [np.full(size, np.nan, np.float32) for _ in range(3)]
        scale[0] = 0.5
    request.wait()
    assert (output == 2).all()
    assert np.isnan(reused).all()


def test_tensors_and_a_weight_that_is_a_parameter(comm):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    hidden, residual = torch.randn(2, 3, 5, 96, dtype=torch.bfloat16)
    weight = torch.nn.Parameter(torch.randn(96, dtype=torch.bfloat16))

    def rows(tensor):
        return tensor.detach().float().numpy().astype(BFLOAT16).reshape(-1, 96)

    expected = oracle.rms_norm([rows(hidden)], rows(weight)[0], 1e-5, rows(residual))
    comm.allreduce_rms_norm(hidden, hidden, weight, 1e-5, residual)
    assert [rows(hidden).tobytes(), rows(residual).tobytes()] == [x.tobytes() for x in expected]
