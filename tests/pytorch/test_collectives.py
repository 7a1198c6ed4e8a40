"""Every collective, in each form that PyTorch offers."""

import gc
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

from pytorch.ranks import assert_equal, meet, on_ranks

SIZE = 3
RANKS = range(SIZE)


def values(rank, count, device="cpu"):
    return (torch.arange(count, device=device) % 100 + 1000 * (rank + 1)).float()


def total(count):
    return sum(values(rank, count) for rank in RANKS)


def finish(work, async_op):
    assert (work is not None) == async_op
    if async_op:
        assert work.wait()


def strided(tensor):
    return torch.stack([tensor, tensor], 1)[:, 0]


def check_collectives(rank, device, count, layout, async_op):
    def mine(elements=count, of=rank):
        return layout(values(of, elements, device))

    def blank(elements=count):
        return layout(torch.full((elements,), -1.0, device=device))

    def call(function, *arguments, **options):
        finish(function(*arguments, **options, async_op=async_op), async_op)

    everything = torch.cat([values(other, count) for other in RANKS])
    piece = slice(rank * count, (rank + 1) * count)

    call(dist.all_reduce, x := mine())
    assert_equal(x, total(count))
    call(dist.reduce, x := mine(), 1)
    assert_equal(x, total(count) if rank == 1 else mine())
    call(dist.broadcast, x := mine(), 2)
    assert_equal(x, values(2, count))
    call(dist.all_gather, parts := [blank() for _ in RANKS], mine())
    assert_equal(torch.cat(parts), everything)
    call(dist.all_gather_into_tensor, x := blank(SIZE * count), mine())
    assert_equal(x, everything)
    call(dist.reduce_scatter, x := blank(), list(mine(SIZE * count).tensor_split(SIZE)))
    assert_equal(x, total(SIZE * count)[piece])
    call(dist.reduce_scatter_tensor, x := blank(), mine(SIZE * count), ReduceOp.AVG)
    assert_equal(x, total(SIZE * count)[piece] / SIZE)
    call(dist.gather, mine(), parts := [blank() for _ in RANKS] if rank == 1 else None, 1)
    if rank == 1:
        assert_equal(torch.cat(parts), everything)
    call(dist.scatter, x := blank(), [mine(of=other) for other in RANKS] if rank == 2 else None, 2)
    assert_equal(x, mine())
    call(dist.all_to_all_single, x := blank(SIZE * count), mine(SIZE * count))
    assert_equal(x, torch.cat([values(other, SIZE * count)[piece] for other in RANKS]))
    call(dist.barrier)

    # Uneven: rank r's piece has r × count elements.
    call(dist.all_gather, parts := [blank(other * count) for other in RANKS], mine(rank * count))
    assert_equal(torch.cat(parts), torch.cat([values(other, other * count) for other in RANKS]))
    call(dist.reduce_scatter, x := blank(rank * count), [mine(other * count) for other in RANKS])
    assert_equal(x, total(rank * count))
    parts = [blank(rank * count) for _ in RANKS]
    call(dist.all_to_all, parts, [mine(other * count) for other in RANKS])
    assert_equal(torch.cat(parts), torch.cat([values(other, rank * count) for other in RANKS]))


@on_ranks(SIZE)
def test_collectives(rank, device):
    for case in itertools.product([0, 5, 70_001], [torch.clone, strided], [False, True]):
        check_collectives(rank, device, *case)


@on_ranks(SIZE)
def test_splits_overlaps_and_coalescing(rank, device):
    # Rank 0's own pieces are equal, so it passes no sizes.
    rows = [[1, 1, 1], [1, 0, 4], [1, 2, 0]]
    sent, received = rows[rank], [row[rank] for row in rows]
    x = torch.empty(sum(received), 2, device=device)
    sizes = (received, sent) if rank else ()
    dist.all_to_all_single(x, torch.full((sum(sent), 2), float(rank), device=device), *sizes)
    assert_equal(x[:, 1], torch.arange(SIZE).repeat_interleave(torch.tensor(received)))

    for place in (rank, 0):
        x = values(rank, 2 * SIZE, device)
        dist.reduce_scatter_tensor(own := x[2 * place : 2 * place + 2], x)
        assert_equal(own, total(2 * SIZE)[2 * rank : 2 * rank + 2])
        dist.all_gather_into_tensor(x, own)
        assert_equal(x, total(2 * SIZE))
    dist.all_to_all_single(x := values(rank, SIZE, device), x)
    assert_equal(x, [1000 * (other + 1) + rank for other in RANKS])

    tensors = [values(rank, 3, device), values(rank, 50_000, device).long()]
    with dist._coalescing_manager(device=torch.device(device), async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
        dist.broadcast(x := values(rank, 4, device), 1, async_op=True)
    manager.works[0].get_future().wait()
    manager.wait()
    assert_equal(x, values(1, 4))
    for tensor in tensors:
        assert_equal(tensor, total(len(tensor)))

    inputs = [values(rank, SIZE * count, device) for count in (1, 4)]
    parts = functional.reduce_scatter_tensor_coalesced(inputs, "sum", [0, 0], dist.group.WORLD)
    for whole in functional.all_gather_into_tensor_coalesced(parts, dist.group.WORLD):
        assert_equal(whole + 0, total(len(whole)))
    outputs = [[torch.empty_like(tensor) for tensor in inputs] for _ in RANKS]
    dist.group.WORLD.allgather_coalesced(outputs, inputs).wait()
    assert_equal(outputs[2][1], values(2, SIZE * 4))


@on_ranks(SIZE)
def test_types_and_operators(rank, device):
    def reduced(by_rank, dtype, op):
        tensor = torch.tensor(by_rank[rank], device=device).to(dtype)
        dist.all_reduce(tensor, op)
        return tensor

    integers = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    eights = [torch.float8_e4m3fn, torch.float8_e5m2]
    arithmetic = [(ReduceOp.SUM, 6), (ReduceOp.PRODUCT, 6), (ReduceOp.MIN, 1), (ReduceOp.MAX, 3)]
    for dtype in [*integers, torch.uint16, torch.uint32, torch.uint64, *floats, *eights]:
        for op, result in [*arithmetic, (ReduceOp.AVG, 2)]:
            assert reduced([1, 3, 2], dtype, op).item() == result
    for dtype in integers:
        for op, result in [(ReduceOp.BAND, 4), (ReduceOp.BOR, 15), (ReduceOp.BXOR, 6)]:
            assert reduced([12, 7, 13], dtype, op).item() == result
    # Rounding at each hop would give 256.
    assert reduced([256, 1, 1], torch.bfloat16, ReduceOp.SUM).item() == 258

    for factor in (rank + 0.5, torch.tensor([rank + 0.5], device=device)):
        assert reduced([2, 4, 8], torch.float32, dist._make_nccl_premul_sum(factor)).item() == 27

    flags = [[1, 1, 0], [1, 0, 0], [1, 1, 0]]
    for ops, result in [
        ((ReduceOp.SUM, ReduceOp.MAX, ReduceOp.BOR), [1, 1, 0]),
        ((ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.BAND, ReduceOp.BXOR), [1, 0, 0]),
    ]:
        for op in ops:
            assert_equal(reduced(flags, torch.bool, op).view(torch.uint8), result)

    numbers = [1 + 2j, 3 + 4j, 2 + 3j]
    assert reduced(numbers, torch.complex64, ReduceOp.SUM).item() == 6 + 9j
    assert reduced(numbers, torch.complex128, ReduceOp.AVG).item() == 2 + 3j
    x = torch.tensor([numbers[rank]], device=device)
    for op in (ReduceOp.PRODUCT, ReduceOp.MAX):
        # The group's own method, since the function refuses before the back end sees it.
        with pytest.raises(dist.DistBackendError, match="not defined on c10::complex"):
            dist.group.WORLD.allreduce([x], op)
    dist.group.WORLD.allreduce([x]).wait()
    assert x.item() == 6 + 9j

    # A type that Allfold lacks can be moved, but not reduced.
    x = torch.full((5,), rank + 1, dtype=torch.uint8, device=device)
    dist.broadcast(x.view(torch.float8_e4m3fnuz), 2)
    assert_equal(x, [3] * 5)
    with pytest.raises(dist.DistBackendError, match="not defined on"):
        dist.all_reduce(x.view(torch.float8_e4m3fnuz))


@on_ranks(SIZE)
def test_unusual_tensors(rank, device):
    # The ranks' strides differ; the elements still meet by index.
    x = values(rank, 6, device).view(2, 3)
    x = x.t().contiguous().t() if rank == 1 else x
    dist.all_reduce(x.requires_grad_(), async_op=True).wait()
    assert_equal(x.detach().flatten(), total(6))

    with torch.inference_mode():
        work = dist.all_reduce(x := strided(values(rank, 4, device)), async_op=True)
    assert_equal(work.get_future().wait()[0], total(4))

    dense = torch.zeros(5, 2, device=device)
    dense[[0, rank + 1]] = rank + 1.0
    dist.all_reduce(sparse := dense.to_sparse(1))
    dist.all_reduce(dense)
    assert_equal(sparse.to_dense(), dense)

    gathered = [None] * SIZE
    dist.all_gather_object(gathered, {"rank": [rank] * rank})
    assert gathered == [{"rank": [other] * other} for other in RANKS]
    dist.broadcast_object_list(objects := [rank, "é" * rank], 2, device=torch.device(device))
    assert objects == [2, "éé"]
    dist.scatter_object_list(own := [None], ["a", "bb", "ccc"] if rank == 0 else None)
    dist.gather_object(own[0], gathered if rank == 1 else None, 1)
    assert rank != 1 or gathered == ["a", "bb", "ccc"]


@on_ranks(SIZE)
def test_asynchronous_work(rank, device):
    dist.all_reduce(torch.zeros(1, device=device))
    count = 1 << 18
    expected = total(count)

    # Rank 0 frees its input and fills new tensors while the others have yet to come.
    x = torch.empty(count // SIZE, device=device)
    for _ in range(3):
        torch.full((count // SIZE * SIZE,), -1.0, device=device)
    source = values(rank, count // SIZE * SIZE, device)
    address = source.data_ptr()
    if rank != 0:
        meet("freed")
    dist.reduce_scatter_tensor(x, source, async_op=True)
    del source
    gc.collect()
    if rank == 0:
        assert torch.full((count // SIZE * SIZE,), -1.0, device=device).data_ptr() != address
        meet("freed")
    dist.barrier()
    assert_equal(x, expected[rank * len(x) : (rank + 1) * len(x)])

    x = values(rank, count, device)
    if rank != 0:
        meet("polled")
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        meet("polled")

    # A callback may wait for another collective.
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    assert_equal(work.get_future().then(again).wait(), SIZE * expected)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(x)
        dist.broadcast(x, 0, async_op=True).wait()
    assert {"allfold:all_reduce", "allfold:broadcast"} <= {e.name for e in profile.events()}


@on_ranks(2)
def test_offsets_past_two_to_the_31(rank, device):
    # Only rank 0's pieces are long, and it keeps most for itself. Untouched pages cost nothing.
    kept = 2**31 + 5 if rank == 0 else 0
    source = torch.empty(kept + 7, dtype=torch.uint8, device=device)
    source[-7:] = torch.arange(7) + 10 * rank
    sizes = [kept, 7] if rank == 0 else [7, 0]
    dist.all_to_all_single(source, source, sizes, sizes)
    assert_equal(source[-7:], torch.arange(7) + 10 * (1 - rank))


@pytest.mark.gpu
@on_ranks(2)
def test_graphs_and_streams(rank):
    x = torch.zeros(1000, device="cuda")
    dist.all_reduce(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(x)
        dist.all_reduce(x, async_op=True).wait()
    for step in range(20):
        x.fill_(step + rank)
        graph.replay()
        assert_equal(x, [2 * (2 * step + 1)] * 1000)

    for async_op in (False, True):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            finish(dist.all_reduce(x.fill_(rank + 1), async_op=async_op), async_op)
            assert_equal(x, [3] * 1000)
    del graph
    dist.destroy_process_group()
