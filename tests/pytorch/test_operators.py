"""`torch.ops.allfold`, called eagerly. test_compiled_operators.py has `torch.compile`."""

import json
import os
import signal
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from allfold.torch import all_reduce_rms_norm, process_group
from conformance import oracle
from pytorch.fused import TYPES, Case, assert_same_bits, to_numpy
from pytorch.ranks import assert_equal, meet, on_ranks
from pytorch.test_as_gloo import start_again, store
from pytorch.test_failures import fails
from pytorch.test_memory import allocate

FUSED = torch.ops.allfold.all_reduce_rms_norm


def variants(case, device):
    return [
        {},
        {"residual": case.residual, "eps": 1e-3, "weight_offset": 1},
        {"scale": 0.02},
        {"scale": torch.tensor([0.02], device=device)},
        {"row_scales": case.row_scales},
    ]


def check_group(group, device):
    case = Case(group.rank(), group.size(), (5, 40), device)
    result = all_reduce_rms_norm(case.input, case.weight, residual=case.residual, group=group)
    case.check(result, residual=case.residual)


@on_ranks(3)
def test_every_variant(rank, device):
    for dtype in TYPES:
        for shape in [(0, 8), (1,), (2, 3, 577), (70, 4096)]:
            case = Case(rank, 3, shape, device, dtype)
            for keywords in variants(case, device):
                result = all_reduce_rms_norm(case.input, case.weight, **keywords)
                assert result.shape == shape
                case.check(result, **keywords)
            assert_equal(case.input, case.inputs[rank])


@on_ranks(2)
def test_layouts_and_the_operator_itself(rank, device):
    name = dist.group.WORLD.group_name
    case = Case(rank, 2, (300, 1024), device)
    output = torch.empty_like(case.input, dtype=torch.float8_e4m3fn)
    strided_weight = case.weight.repeat_interleave(2)[::2]
    FUSED(case.input.T.contiguous().T, output, strided_weight, name, scale=0.5)
    case.check(output, scale=0.5)

    flat, residual = (allocate(300 * 1024, device, torch.bfloat16) for _ in range(2))
    flat.copy_(case.input.flatten())
    residual.copy_(case.residual.flatten())
    version = residual._version
    assert all_reduce_rms_norm(flat, case.weight, residual=residual, out=flat) is flat
    case.check(flat, residual=residual)
    assert residual._version > version

    x = torch.arange(6, device=device).view(2, 3).T + rank
    torch.ops.allfold.all_reduce(x, total := x.new_empty(3, 2), name)
    assert_equal(total, [[1, 7], [3, 9], [5, 11]])
    torch.ops.allfold.all_reduce(total, total, name)
    assert_equal(total, [[2, 14], [6, 18], [10, 22]])


@on_ranks(3)
def test_parts_give_the_bits_of_as_many_ranks(rank, device):
    name = dist.group.WORLD.group_name
    for parts in ([3, 3, 2], [0, 5, 1], [1, 1, 1]):
        own = slice(sum(parts[:rank]), sum(parts[: rank + 1]))
        for dtype in TYPES:
            case = Case(0, sum(parts), (2, 3, 40), device, dtype)
            input = case.inputs[own].to(device)
            expected = oracle.reduce([to_numpy(each) for each in case.inputs], "sum")
            # Widening is exact, so float32 parts have the same sum.
            for given in (input, input.float(), input.mT.contiguous().mT):
                torch.ops.allfold.all_reduce(given, total := case.input.clone(), name, parts)
                assert_same_bits(total, expected)
                for keywords in variants(case, device):
                    case.residual.copy_(case.first_residual)
                    result = all_reduce_rms_norm(given, case.weight, parts=parts, **keywords)
                    case.check(result, **keywords)

    input = torch.arange(8.0, device=device).view(2, 4)
    for pattern, arguments in [
        ("input has no dimensions", (input[0, 0], input[1, 0], name, [1, 1, 1])),
        (
            r"output has shape \[2, 4\], but a part of input has \[4\]",
            (input, input, name, [2] * 3),
        ),
        ("output has type int32", (input, input[0].int(), name, [2] * 3)),
        ("parts holds 4294967298", (input, input[0], name, [2, 2, 2 + 2**32])),
        ("parts", (input, input[0], name, [2, 2])),
        ("parts", (input, input[0], name, [3, 3, 3])),
    ]:
        with fails(pattern):
            torch.ops.allfold.all_reduce(*arguments)
    with fails("weight has type float64"):
        all_reduce_rms_norm(input, input[0].double(), parts=[2] * 3)
    torch.ops.allfold.all_reduce(input, input[0], name, [2] * 3)
    assert_equal(input[0], [12, 18, 24, 30])


@on_ranks(2)
def test_it_takes_its_turn_among_asynchronous_collectives(rank, device):
    case = Case(rank, 2, (64, 1024), device)
    residual = case.residual * (1 - rank)
    work = dist.all_reduce(residual, async_op=True)
    case.check(all_reduce_rms_norm(case.input, case.weight, residual=residual), residual=residual)
    work.wait()


@on_ranks(3)
def test_kinds_of_group(rank, device):
    pair = dist.new_group([0, 2])
    if rank == 1:
        with pytest.raises(ValueError, match="a group that this rank belongs to"):
            all_reduce_rms_norm(torch.ones(1), torch.ones(1), group=pair)
    else:
        check_group(pair, device)
    case = Case(rank, 3, (5, 40), device)
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    case.check(all_reduce_rms_norm(case.input, case.weight, group=mesh))
    standalone = process_group(store("own"), rank, 3)
    check_group(standalone, device)
    start_again("gloo")
    check_group(dist.group.WORLD, device)
    check_group(standalone, device)
    standalone.shutdown()


@on_ranks(2, backend="gloo")
def test_other_back_ends_and_debug_wrappers(rank):
    def expect_refusals():
        with fails("uses gloo for cpu tensors, but this operator needs Allfold"):
            check_group(dist.group.WORLD, "cpu")
        with fails("group_name is 'tp', but no process group has that name"):
            FUSED(torch.ones(1), torch.ones(1), torch.ones(1), "tp")

    # Loading the back end replaces the kernels.
    expect_refusals()
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    check_group(dist.new_group(backend="allfold"), "cpu")
    expect_refusals()


def test_it_exists_without_a_build(tmp_path):
    program = (
        "import torch, allfold.torch; print(torch.ops.allfold.all_reduce_rms_norm.overloads())"
    )
    variables = os.environ | {"TORCH_EXTENSIONS_DIR": str(tmp_path)}
    assert "default" in subprocess.check_output(
        [sys.executable, "-c", program], env=variables, text=True
    )
    assert not list(tmp_path.iterdir())


@on_ranks(2)
def test_refusals_write_nothing_and_leave_the_group_usable(rank, device):
    case = Case(rank, 2, (4, 8), device)
    x, weight, residual = case.input, case.weight, case.residual
    output = torch.zeros_like(x)
    quantized = {"out": torch.empty_like(x, dtype=torch.float8_e4m3fn)}
    strided = torch.zeros_like(x.T.contiguous()).T
    for pattern, changes in [
        ("input has type float64", {"input": x.double()}),
        ("input has type complex64", {"input": x.to(torch.complex64)}),
        (r"input has shape \[8, 4\], but weight has 8", {"input": x.T}),
        (r"input has shape \[31\], but weight has 8", {"input": x.flatten()[1:]}),
        ("input requires grad", {"input": x.clone().requires_grad_()}),
        ("weight requires grad.*no_grad", {"weight": torch.nn.Parameter(weight)}),
        ("weight has type float32, but input has bfloat16", {"weight": weight.float()}),
        (r"weight has shape \[0\]", {"weight": weight[:0]}),
        (r"weight has shape \[2, 4\]", {"weight": weight.view(2, 4)}),
        ("output has type float16", {"out": output.half()}),
        (r"output has shape \[2, 8\]", {"out": output[:2]}),
        ("output is written in place, so it must be contiguous", {"out": strided}),
        ("residual is written in place, so it must be contiguous", {"residual": strided}),
        ("residual has type float32, but weight has bfloat16", {"residual": residual.float()}),
        (r"residual has shape \[8\]", {"residual": residual[0]}),
        ("overlaps residual", {"residual": output}),
        ("needs scale or row_scales", quantized),
        ("only float8_e4m3 is scaled", {"scale": 1.0}),
        ("eps is -1", {"eps": -1}),
        ("scale has 4 elements, but needs 1", quantized | {"scale": case.row_scales}),
        ("row_scales has type bfloat16", quantized | {"row_scales": weight[:4]}),
        ("row_scales has 3 elements, but needs 4", quantized | {"row_scales": case.row_scales[1:]}),
        ("both given", quantized | {"scale": 1.0, "row_scales": case.row_scales}),
        *[("weight is on cpu", {"weight": weight.cpu()})] * (device == "cuda"),
    ]:
        arguments = {"input": x, "weight": weight, "residual": residual, "out": output}
        with fails(pattern):
            all_reduce_rms_norm(**arguments | changes)
    with pytest.raises(ValueError, match="eps is None"):
        all_reduce_rms_norm(x, weight, eps=None, out=output)
    assert not output.any()
    with torch.no_grad():
        result = all_reduce_rms_norm(x, torch.nn.Parameter(weight), residual=residual)
    case.check(result, residual=residual)


@on_ranks(2)
def test_disagreement_timeout_and_flight_recorder(rank):
    case = Case(rank, 2, (3, 11), "cpu")
    short = dist.new_group()
    with fails("rank 0 passed all_reduce_rms_norm.*rank 1 passed all_reduce_rms_norm"):
        all_reduce_rms_norm(case.input, case.weight, [1e-5, 1e-6][rank])
    if rank == 0:
        short.set_timeout(timedelta(seconds=0.2))
        with fails("rank 1 did not arrive within 0.2 s"):
            all_reduce_rms_norm(case.input, case.weight, group=short)
    trace = json.loads(torch._C._distributed_c10d._dump_fr_trace_json())
    assert trace["entries"][-1]["profiling_name"] == "allfold:all_reduce_rms_norm"
    assert trace["entries"][-1]["input_sizes"] == [[3, 11], [11]]
    meet("late")


@on_ranks(3, exits={1: -signal.SIGKILL})
def test_a_dead_rank_is_named(rank):
    check_group(dist.group.WORLD, "cpu")
    meet("alive")
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with fails("rank 1 died"):
        check_group(dist.group.WORLD, "cpu")


@pytest.mark.gpu
@on_ranks(2)
def test_graphs_replay_every_variant(rank):
    check_group(dist.group.WORLD, "cuda")
    for shape in [(2, 4096), (256, 4096)]:
        case = Case(rank, 2, shape, "cuda")
        input = allocate(case.input.numel(), "cuda", torch.bfloat16).view(shape).zero_()
        # The graph reads the scale's tensor when it is replayed, so this keeps it.
        calls = variants(case, "cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [all_reduce_rms_norm(input, case.weight, **keywords) for keywords in calls]
            torch.ops.allfold.all_reduce(input, input, dist.group.WORLD.group_name)
        for _ in range(3):
            input.copy_(case.input)
            case.residual.copy_(case.first_residual)
            graph.replay()
            for result, keywords in zip(results, calls, strict=True):
                case.check(result, **keywords)
            assert_equal(input, case.inputs[0] + case.inputs[1])
        del graph
