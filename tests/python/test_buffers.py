"""The kinds of array that calls take on the CPU."""

import array
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import allfold

from .harness import failure_of, on_threads

torch = pytest.importorskip("torch")


class DLPackOnly:
    def __init__(self, inner):
        self.inner = inner

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()

    def __dlpack__(self, **keywords):
        return self.inner.__dlpack__(**keywords)


class OldDLPackOnly(DLPackOnly):
    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__()


def doubled(comm, send, recv):
    comm.allreduce(send, recv, comm.create_pre_mul_sum(2))


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, DLPackOnly, OldDLPackOnly])
@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float64", "int16", "uint8"]
)
def test_tensors(comm, name, wrap):
    dtype = getattr(torch, name)
    send, recv = torch.arange(8).to(dtype)[2:].view(2, 3), torch.zeros(7).to(dtype)
    doubled(comm, wrap(send), wrap(recv[:6]))
    assert recv.double().tolist() == [4, 6, 8, 10, 12, 14, 0]


def test_parameters_and_their_gradients():
    def body(comm):
        weight = torch.nn.Parameter(torch.full((2,), comm.rank + 1.0, dtype=torch.bfloat16))
        (weight * weight).sum().backward()
        comm.allreduce(weight.grad, weight.grad, allfold.AVG)
        comm.broadcast(weight, weight, root=1)
        return weight.tolist(), weight.grad.tolist()

    assert on_threads(2, body) == [([2, 2], [3, 3])] * 2


def test_frameworks_mix_in_one_call(comm):
    recv = torch.zeros(2, dtype=torch.bfloat16)
    doubled(comm, np.array([1, 3], ml_dtypes.bfloat16), recv)
    assert recv.tolist() == [2, 6]


@pytest.mark.parametrize(
    ("tensor", "reason"),
    [
        (lambda: torch.zeros(2, 2).T, "strides (1, 2)"),
        (lambda: DLPackOnly(torch.zeros(8)[::2]), "strides (2,)"),
        (lambda: torch.zeros(1).expand(4), "strides (0,)"),
        (lambda: torch.zeros(4, device="meta"), "device meta"),
        (lambda: torch.zeros(4).to_sparse(), "dense"),
        (lambda: torch.zeros(4, dtype=torch.float8_e4m3fnuz), "float8_e4m3fnuz"),
        (lambda: torch.zeros(4, dtype=torch.complex64).conj(), "conjugated"),
        (lambda: torch.zeros(1, dtype=torch.complex64).conj().imag, "negated"),
        (lambda: torch._neg_view(torch.zeros(4)), "negated"),
        (lambda: DLPackOnly(torch.zeros(4, requires_grad=True)), "DLPack"),
        (lambda: DLPackOnly(np.frombuffer(bytes(16), np.float32)), "read-only"),
    ],
)
def test_refused_tensors(comm, tensor, reason):
    # The second try meets whatever the first has cached.
    for _ in range(2):
        error = failure_of(comm.allreduce, torch.ones(4), tensor(), allfold.SUM)
        assert isinstance(error, allfold.InvalidArgumentError)
        assert "recvbuf" in str(error)
        assert reason in str(error)


def test_python_buffers(comm):
    text, numbers = bytearray(5), array.array("d", [0, 0])
    comm.broadcast(b"hello", text, root=0)
    doubled(comm, memoryview(array.array("d", [1, 2])), numbers)
    assert (text, list(numbers)) == (b"hello", [2, 4])


def test_arrays_of_no_dimension_and_subclasses(comm, tmp_path):
    recv = np.memmap(tmp_path / "file", np.longlong, "w+", shape=(1, 1))
    for value in (3, 4):
        doubled(comm, np.array(value, np.int64), recv)
        assert recv.item() == 2 * value


def test_a_call_keeps_no_reference(comm):
    for make in (np.ones, torch.ones):
        values = make(4)
        alive = weakref.ref(values)
        for _ in range(2):
            comm.allreduce(values, values, allfold.SUM)
        del values
        assert alive() is None


def test_allocated_memory_is_shared_with_its_views(comm):
    buffer = allfold.mem_alloc(16, device="cpu")
    assert (buffer.size, buffer.device, buffer.dtype) == (16, "cpu", allfold.UINT8)
    whole = buffer.view(allfold.BFLOAT16)
    tensor = torch.from_dlpack(whole)
    tensor.copy_(torch.arange(8))
    doubled(comm, buffer.view(torch.bfloat16, 4), buffer.view("bfloat16", offset=8))
    assert np.asarray(whole).tolist() == [0, 1, 2, 3, 0, 2, 4, 6]
    assert np.from_dlpack(buffer).ctypes.data == buffer.handle == tensor.data_ptr()
    assert torch.from_dlpack(OldDLPackOnly(whole)).tolist() == tensor.tolist()


@pytest.mark.parametrize("view", [np.asarray, torch.from_dlpack])
def test_views_outlive_mem_free(comm, view):
    buffer = allfold.mem_alloc(1 << 20, "cpu")
    values = view(buffer)
    allfold.mem_free(buffer)
    assert isinstance(failure_of(comm.recv, buffer, 0), allfold.UsageError)
    del buffer
    gc.collect()
    values[:] = 1
    assert values.sum() == 1 << 20


@pytest.mark.parametrize("count", [0, 5])
def test_copies_to_and_from_a_device(device, count):
    buffer, result = allfold.mem_alloc(8 * count, device), np.zeros(count)
    buffer.copy_from(np.arange(count, dtype=np.float64))
    buffer.copy_to(result)
    assert list(result) == list(range(count))
    assert "target has 8 bytes" in str(failure_of(buffer.copy_to, np.zeros(1)))


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [({"count": 3}, "count is 3"), ({}, "10 bytes"), ({"offset": 2}, "offset is 2")],
)
def test_views_stay_inside_and_aligned(keywords, reason):
    assert reason in str(failure_of(allfold.mem_alloc(10, "cpu").view, np.float32, **keywords))
