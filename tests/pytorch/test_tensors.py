"""Which tensors are taken, what may be written, and composite calls on which ranks disagree."""

import mmap
import tempfile
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from allfold.torch import _backend
from pytorch.ranks import assert_equal, meet, on_ranks


def read_only(tensor):
    """A write to it is a segmentation fault."""
    with tempfile.TemporaryFile() as file:
        file.write(tensor.numpy().tobytes())
        file.flush()
        memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)


@on_ranks(2)
def test_inputs_are_only_read(rank):
    for rows in (2, 600):
        values = torch.arange(float(rows * rows)).view(rows, rows)
        fixed = read_only(values)
        for view in (torch.Tensor.detach, torch.t, lambda matrix: matrix[0].expand_as(matrix)):
            source, expected = view(fixed), view(values)
            one, both = torch.zeros(rows, rows), torch.zeros(2 * rows, rows)
            dist.broadcast(source if rank == 0 else one, 0)
            assert rank == 0 or torch.equal(one, expected)
            dist.reduce(source if rank == 0 else one, 1)
            assert rank == 0 or torch.equal(one, 2 * expected)
            dist.all_gather_into_tensor(both, source)
            dist.gather(source, list(both.chunk(2)) if rank == 0 else None, 0)
            assert torch.equal(both, torch.cat([expected] * 2))
            dist.scatter(one, [source] * 2 if rank == 0 else None, 0)
            assert torch.equal(one, expected)
            dist.reduce_scatter_tensor(one[: rows // 2], source)
            dist.all_to_all_single(one, source)
            assert torch.equal(one, torch.cat([expected.chunk(2)[rank]] * 2))
            dist.send(source, 1) if rank == 0 else dist.recv(one, 0)
            assert rank == 0 or torch.equal(one, expected)


@on_ranks(2)
def test_unusual_tensors(rank):
    misaligned = torch.frombuffer(bytearray(17), dtype=torch.float64, offset=1).fill_(rank + 1)
    with torch.inference_mode():
        inference = torch.full((2, 2), rank + 1.0).t()
    tracked = torch.full((2, 2), rank + 1.0).t().requires_grad_()
    shared = torch.full((2,), rank + 1.0)
    for x in (misaligned, inference, tracked, shared._lazy_clone(), torch.tensor(1.5)):
        dist.all_reduce(x, async_op=True).wait()
        assert x.unique().tolist() == [3]
    assert shared.tolist() == [rank + 1] * 2

    dist.all_gather_into_tensor(both := torch.ones(4), torch._efficientzerotensor(2))
    assert_equal(both, [0] * 4)


@on_ranks(2)
def test_storage_that_is_too_small(rank, device):
    good = torch.ones(8, device=device)
    for kept in (0, 60):
        for view in (lambda x: x[8:], lambda x: x[1::2]):
            small = view(torch.ones(16, device=device))
            small.untyped_storage().resize_(kept)
            for call in [
                lambda x: dist.all_reduce(x),
                lambda x: dist.broadcast(x, 0, async_op=True),
                lambda x: dist.all_gather([good, x], good),
                lambda x: dist.all_to_all_single(good, x),
                lambda x: dist.isend(x, 1 - rank),
                lambda x: dist.irecv(x, 1 - rank),
            ]:
                with pytest.raises(dist.DistBackendError, match=f"64 bytes.*storage has {kept}"):
                    call(small)
    dist.all_reduce(good)
    assert_equal(good, [2] * 8)


@on_ranks(2)
def test_storage_that_is_freed_before_its_turn(rank):
    if rank == 1:
        meet("freed")
    dist.barrier(async_op=True)
    work = dist.all_reduce(x := torch.ones(1 << 20), async_op=True)
    if rank == 0:
        x.untyped_storage().resize_(0)
        meet("freed")
    with pytest.raises(dist.DistBackendError, match=("was resized", "rank 0 aborted")[rank]):
        work.wait()


@on_ranks(2)
def test_sparse_sums(rank, device):
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        for scale in (0, 1):
            dense = torch.eye(3, device=device) * scale
            dist.all_reduce(x := (dense * rank).to(dtype).to_sparse())
            assert_equal(x.to_dense(), dense)
    one = torch.eye(4, device=device)
    for other, text in [
        (torch.eye(5, device=device).to_sparse(), r"\[4, 4\].*\[5, 5\]"),
        (one.to_sparse(1), "2 sparse dimensions.*1 sparse dimensions"),
        (one.int().to_sparse(), "float.*int"),
        (one, "all_reduce.*begins a sparse"),
    ]:
        group = dist.new_group()
        with pytest.raises(dist.DistBackendError, match=f"rank 0 passed.*{text}"):
            work = dist.all_reduce((one.to_sparse(), other)[rank], group=group, async_op=True)
            work.wait(timedelta(seconds=30))
        meet(text)


@on_ranks(2)
def test_coalesced_calls_all_read_what_was_there_before(rank, device):
    for step in (1, 2):
        x = torch.ones(6 * step, device=device)[::step]
        dist.group.WORLD.allreduce_coalesced([x[:4], x[2:], x[2:]]).wait()
        assert_equal(x, [2] * 6)
        result = torch.zeros(12, device=device)
        with dist._coalescing_manager():
            dist.all_gather_into_tensor(x, torch.zeros(3, device=device))
            dist.all_gather_into_tensor(result, x)
        assert_equal(torch.cat([x, result]), [0] * 6 + [2] * 12)


@on_ranks(2)
def test_coalesced_calls_of_different_lengths(rank, device):
    tensors = [torch.ones(2, device=device) for _ in range(3)]
    wide = [torch.ones(4, device=device) for _ in range(3)]
    calls = [
        lambda i: dist.all_reduce(tensors[i], group=group),
        lambda i: dist.all_gather_into_tensor(wide[i], tensors[i], group),
        lambda i: dist.reduce_scatter_tensor(tensors[i], wide[i], group=group),
    ]
    for index, call in enumerate(calls):
        group = dist.new_group()
        with pytest.raises(dist.DistBackendError, match="coalesced operation of N tensors"):
            with dist._coalescing_manager(group, async_ops=True) as batch:
                for i in range(1 + index % 2 + rank):
                    call(i)
            batch.works[0].wait(timedelta(seconds=30))
        meet(f"call {index}")


@pytest.mark.gpu
@on_ranks(2)
def test_under_the_name_gloo_ranks_may_differ_in_their_device(rank):
    backend = _backend.create(dist.distributed_c10d._get_default_store(), rank, 2, 60.0, "gloo")
    device = ("cuda", "cpu")[rank]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x = torch.full((3, 1000), rank + 1.0, device=device).t()
        doubled = backend.allreduce([x]).get_future().then(lambda done: 2 * done.value()[0])
        assert doubled.wait().unique().tolist() == [6]
        backend.allreduce([sparse := x.to_sparse()]).wait()
        assert sparse.to_dense().unique().tolist() == [6]
        (backend.recv, backend.send)[rank]([x.fill_(rank)], 1 - rank, 0).wait()
        assert x.unique().tolist() == [1]
    backend.shutdown()
