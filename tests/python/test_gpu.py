"""GPU arrays, and the streams that calls on them use."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest

import allfold

from .harness import DEADLINE, failure_of, launch, on_threads, program
from .test_buffers import DLPackOnly

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

COUNT = 1000


@pytest.fixture(scope="module")
def gpu():
    """One rank. Its kernels and torch's are loaded here, as loading can wait for other streams."""
    with allfold.Communicator.init_all(["cuda:0"], timeout=DEADLINE)[0] as comm:
        with late_input(torch.cuda.Stream()) as (send, recv):
            comm.allreduce(send, recv, allfold.SUM, stream=torch.cuda.default_stream())
        yield comm


@contextlib.contextmanager
def late_input(stream):
    """Ones arrive in the first tensor 20 ms from now: a call on another stream would read zeros."""
    send, recv = torch.zeros(COUNT, device="cuda"), torch.zeros(COUNT, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(40_000_000)
        send.fill_(1)
    yield send, recv
    torch.cuda.synchronize()


def cuda_array(tensor, **fields):
    interface = tensor.__cuda_array_interface__ | {"version": 3, "stream": None} | fields
    return SimpleNamespace(__cuda_array_interface__=interface)


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, DLPackOnly])
def test_torch_current_stream(gpu, wrap):
    stream = torch.cuda.Stream()
    with late_input(stream) as (send, recv), torch.cuda.stream(stream):
        gpu.allreduce(wrap(send), wrap(recv), allfold.SUM)
    assert recv.sum().item() == COUNT


@pytest.mark.parametrize("form", [lambda stream: stream, lambda stream: stream.cuda_stream])
def test_named_stream(gpu, form):
    stream = torch.cuda.Stream()
    with late_input(stream) as (send, recv):
        gpu.allreduce(send, recv, allfold.SUM, stream=form(stream))
    assert recv.sum().item() == COUNT


def test_cupy_current_stream(gpu):
    cupy = pytest.importorskip("cupy")
    stream = cupy.cuda.Stream(non_blocking=True)
    with late_input(torch.cuda.ExternalStream(stream.ptr)) as tensors:
        send, recv = map(cupy.asarray, tensors)
        with stream:
            gpu.allreduce(send, recv, allfold.SUM)
            assert "streams" in str(failure_of(gpu.allreduce, tensors[0], recv, allfold.SUM))
    assert recv.get().sum() == COUNT


def test_stream_of_a_cuda_array(gpu):
    stream = torch.cuda.Stream()
    with late_input(stream) as (send, recv):
        gpu.allreduce(cuda_array(send, stream=stream.cuda_stream), cuda_array(recv), allfold.SUM)
    assert recv.sum().item() == COUNT


def test_a_dropped_tensor_is_not_reused_before_the_call(gpu):
    stream = torch.cuda.Stream()
    with late_input(stream) as (_, recv):
        gpu.allreduce(torch.full_like(recv, 3), recv, allfold.SUM, stream=stream)
        torch.full_like(recv, 5)
    assert recv.sum().item() == 3 * COUNT


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda good: np.zeros(4, np.float32), "device cpu"),
        (lambda good: torch.zeros(4), "device cpu"),
        (lambda good: allfold.mem_alloc(16, "cpu"), "device cpu"),
        (lambda good: good.view(2, 2).T, "strides"),
        (lambda good: cuda_array(good, shape=(2,), strides=(8,)), "strides"),
        (lambda good: cuda_array(good, data=(good.data_ptr(), True)), "read-only"),
    ],
)
def test_refused_buffers(gpu, make, reason):
    good = torch.zeros(4, device="cuda")
    error = failure_of(gpu.allreduce, torch.ones(4, device="cuda"), make(good), allfold.SUM)
    assert isinstance(error, allfold.InvalidArgumentError)
    assert "recvbuf" in str(error)
    assert reason in str(error)


def test_a_cpu_communicator_refuses_gpu_tensors(comm):
    tensor = torch.zeros(4, device="cuda")
    for buffer in (tensor, DLPackOnly(tensor)):
        assert "sendbuf is on device cuda:0" in str(failure_of(comm.send, buffer, 0))


def test_allocated_memory_pinned_memory_and_a_scalar_on_the_gpu(gpu):
    buffer = allfold.mem_alloc(8).view(allfold.BFLOAT16)
    pinned = torch.arange(4, dtype=torch.bfloat16).pin_memory()
    op = gpu.create_pre_mul_sum(torch.tensor([2], dtype=torch.bfloat16, device="cuda"))
    with gpu.register_buffer(buffer):
        gpu.allreduce(pinned, buffer, op)
        gpu.synchronize()
    assert torch.from_dlpack(buffer).tolist() == [0, 2, 4, 6]


def test_a_fused_call_reads_its_scale_when_it_is_replayed(gpu):
    rows, weight = torch.ones(2, 64, device="cuda"), torch.ones(64, device="cuda")
    output = torch.empty_like(rows, dtype=torch.float8_e4m3fn)
    scale = torch.ones(1, device="cuda")
    error = failure_of(gpu.allreduce_rms_norm, rows, output, weight.cpu(), scale=scale)
    assert "weight is on device cpu" in str(error)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gpu.allreduce_rms_norm(rows, output, weight, eps=0, scale=scale)
    for divisor in (0.5, 4):
        scale.fill_(divisor)
        graph.replay()
        assert output.float().unique().tolist() == [1 / divisor]


def test_ranks_as_threads_with_a_stream_each():
    ranks = allfold.Communicator.init_all(3, device=torch.device("cuda"), timeout=DEADLINE)
    tensors = [torch.full((COUNT,), rank + 1.0, device="cuda") for rank in range(3)]
    streams = [torch.cuda.Stream() for _ in ranks]
    torch.cuda.synchronize()

    def body(comm):
        with torch.cuda.stream(streams[comm.rank]):
            comm.allreduce(tensors[comm.rank], tensors[comm.rank], allfold.SUM)
            comm.barrier()
        comm.synchronize()

    on_threads(ranks, body)
    assert [tensor.sum().item() for tensor in tensors] == [6 * COUNT] * 3


def test_a_registered_tensor_is_let_go_once_no_graph_or_peer_has_it():
    ended = launch(2, *program("registered_tensor"))
    assert ended.returncode == 0, ended.stderr
    is_zero_copy = allfold._core.gpu_info(0)["under_mps"]
    assert ended.stdout.count("direct" if is_zero_copy else "simple") == 2


@pytest.mark.parametrize("weights", [[10], [2, 3, 5]])
def test_an_accumulator_reads_a_scalar_in_memory_when_a_part_is_added(gpu, weights):
    scalar, part, total = (torch.ones(count, device="cuda") for count in (1, COUNT, COUNT))
    op = gpu.create_pre_mul_sum(scalar)
    accumulator = gpu.accumulator(COUNT, torch.float32, op, parts=[len(weights)])
    for weight in weights:
        scalar.fill_(weight)
        accumulator.add(part)
    scalar.fill_(100)
    accumulator.allreduce(total)
    assert total.tolist() == [10] * COUNT
