"""A bad argument is named, with its value; nothing is written, and the communicator still works."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import allfold
from allfold import SUM

from .harness import cpu_ranks, failure_of


def ones(count, dtype=np.float32):
    return np.ones(count, dtype)


def frozen(array):
    view = array.view()
    view.flags.writeable = False
    return view


ON_A_GPU = SimpleNamespace(
    __cuda_array_interface__={"shape": (6,), "typestr": "<f4", "data": (4096, False), "version": 3}
)

# Each gets rank 0 of 2 and six zeros, and is followed by what its message must say.
BAD_CALLS = [
    (lambda c, out: c.allreduce(ones(5), out, SUM), "recvbuf", "6", "5"),
    (lambda c, out: c.allreduce(ones(7), out, SUM), "recvbuf", "6", "7"),
    (lambda c, out: c.allreduce(ones(6, np.int32), out, SUM), "recvbuf", "sendbuf", "int32"),
    (lambda c, out: c.allreduce(ones(3, np.complex64), out, SUM), "recvbuf", "complex"),
    (lambda c, out: c.allreduce(ones(12)[::2], out, SUM), "sendbuf", "strides (8,)"),
    (lambda c, out: c.allreduce(ones(6), out.reshape(2, 3).T, SUM), "recvbuf", "strides (4, 12)"),
    (lambda c, out: c.allreduce(ones(6), out[::-1], SUM), "recvbuf", "strides (-4,)"),
    (lambda c, out: c.allreduce(ones(6), frozen(out), SUM), "recvbuf", "read-only"),
    (lambda c, out: c.allreduce(out[:5], out[1:], SUM), "sendbuf", "recvbuf", "overlap"),
    (lambda c, out: c.allreduce(ones(6, ">f4"), out, SUM), "sendbuf", ">f4"),
    (lambda c, out: c.allreduce(ones(6, object), out, SUM), "sendbuf", "object"),
    (lambda c, out: c.send(ones(6, ml_dtypes.float8_e4m3fnuz), 1), "sendbuf", "float8_e4m3fnuz"),
    (lambda c, out: c.allreduce([1.0] * 6, out, SUM), "sendbuf", "list"),
    (lambda c, out: c.allreduce(ones(6), None, SUM), "recvbuf", "None"),
    (lambda c, out: c.allreduce(ON_A_GPU, out, SUM), "sendbuf", "cuda", "cpu"),
    (lambda c, out: c.allreduce(ones(6), out, allfold.BXOR), "op", "xor", "float32"),
    (lambda c, out: c.allreduce(ones(6), out, "sum"), "op", "'sum'"),
    (lambda c, out: c.allreduce(ones(6), out, allfold.INT32), "op", "INT32"),
    (lambda c, out: c.allreduce(ones(6), out, 99), "op", "99"),
    (lambda c, out: c.allreduce(out, out, c.create_pre_mul_sum(1, allfold.HALF)), "op", "float16"),
    (lambda c, out: c.reduce(ones(6), out, SUM, root=2), "root", "2"),
    (lambda c, out: c.broadcast(ones(6), out, root=-1), "root", "-1"),
    (lambda c, out: c.broadcast(ones(6), out, root=0.5), "root", "0.5"),
    (lambda c, out: c.broadcast(None, out, root=0), "sendbuf", "None"),
    (lambda c, out: c.gather(ones(2), out, root=0), "recvbuf", "6"),
    (lambda c, out: c.scatter(ones(13), out, root=0), "sendbuf", "13"),
    (lambda c, out: c.reduce_scatter(ones(13), out, SUM), "sendbuf", "13"),
    (lambda c, out: c.alltoall(ones(5), out[:5]), "sendbuf", "5"),
    (lambda c, out: c.alltoall(ones(3, np.complex64), out.view(np.complex64)), "sendbuf", "3"),
    (lambda c, out: c.allgather(ones(3), out, counts=[3]), "counts", "[3]"),
    (lambda c, out: c.allgather(ones(3), out, counts=[3, -3]), "counts", "-3"),
    (lambda c, out: c.allgather(ones(3), out, counts=[3, 2]), "counts", "5", "recvbuf"),
    (lambda c, out: c.allgather(ones(3), out, offsets=[0, 3]), "counts", "None"),
    (lambda c, out: c.allgather(ones(3), out, counts=[3, 3], offsets=[0, 4]), "recvbuf", "4"),
    (lambda c, out: c.alltoall(ones(6), out, send_counts=[3, 3]), "recv_counts", "None"),
    (lambda c, out: c.send(ones(6), peer=2), "peer", "2"),
    (lambda c, out: c.recv(out, peer=2**40), "peer", str(2**40)),
    (lambda c, out: c.recv(bytes(6), peer=1), "recvbuf", "read-only bytes"),
    (
        lambda c, out: c.reduce(np.frombuffer(bytes(9), np.int32, 2, 1), None, allfold.SUM, 1),
        "sendbuf",
        "align",
    ),
    (lambda c, out: c.split(color=-5), "color", "-5"),
    (lambda c, out: c.shrink([7]), "exclude_ranks", "7"),
    (lambda c, out: c.shrink(1), "exclude_ranks", "1"),
    (lambda c, out: c.create_pre_mul_sum(ones(2)), "scalar", "2"),
    (lambda c, out: c.register_buffer(out[::2]), "buffer", "strides"),
]


@pytest.mark.parametrize("case", BAD_CALLS, ids=lambda case: "-".join(case[1:]))
def test_bad_call(case):
    call, *words = case
    ranks = cpu_ranks(2)
    out = np.zeros(6, np.float32)
    # The second try meets whatever the first has cached.
    for _ in range(2):
        error = failure_of(call, ranks[0], out)
        assert isinstance(error, allfold.InvalidArgumentError)
        assert all(word in str(error) for word in words), error
    assert not out.any()

    with allfold.group():
        ranks[0].allreduce(ones(6), out, SUM)
        ranks[1].allreduce(ones(6), ones(6), SUM)
    assert list(out) == [2] * 6


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("nranks", 0),
        ("nranks", "2"),
        ("rank", 5),
        ("unique_id", None),
        ("unique_id", allfold.get_unique_id(empty=True)),
        ("config", "cpu"),
        ("device", "tpu"),
        ("device", 1.5),
        ("timeout", -1),
        ("timeout", float("nan")),
        ("timeout", "5"),
        ("algorithm", "ring"),
        ("protocol", 3),
        ("instruction_set", "sse"),
        ("relaxed", "no"),
    ],
)
def test_bad_set_up(name, value):
    good = {"nranks": 1, "rank": 0, "unique_id": allfold.get_unique_id(), "device": "cpu"}
    error = failure_of(allfold.Communicator.init, **good | {name: value})
    assert isinstance(error, allfold.InvalidArgumentError)
    assert name in str(error)
    assert name == "unique_id" or str(value) in str(error)


def test_unknown_option():
    with pytest.raises(TypeError, match="timeot"):
        allfold.init(timeot=3)
