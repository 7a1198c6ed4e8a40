"""`torch.ops.allfold` under `torch.compile`."""

import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from allfold.torch import all_reduce_rms_norm
from pytorch.fused import Case
from pytorch.ranks import assert_equal, on_ranks


def compile_and_run(function, *arguments):
    """Its result, and the source that Inductor wrote."""
    from torch._inductor.utils import run_and_get_code

    result, (source,) = run_and_get_code(torch.compile(function, fullgraph=True), *arguments)
    return result, source[source.index("def call(") :]


def compile_afresh():
    """A cached graph would not show a change in how the operators are lowered."""
    import torch._inductor.config

    torch._inductor.config.fx_graph_cache = False
    torch._inductor.config.compile_threads = 1


@on_ranks(1)
def test_opcheck(rank):
    name = dist.group.WORLD.group_name
    case = Case(rank, 1, (3, 16), "cpu")
    fused = torch.ops.allfold.all_reduce_rms_norm
    output = torch.zeros_like(case.input)
    torch.library.opcheck(torch.ops.allfold.all_reduce, (case.input, output, name))
    torch.library.opcheck(torch.ops.allfold.all_reduce, (case.input, output[0].float(), name, [3]))
    for operator in (fused.default, fused.number):
        torch.library.opcheck(
            operator, (case.input, output, case.weight, name, 1e-5, case.residual)
        )
    arguments = (case.input, output.to(torch.float8_e4m3fn), case.weight, name)
    # The check of the schema compares with `allclose`, which float8 lacks.
    checks = ("test_faketensor", "test_aot_dispatch_dynamic")
    torch.library.opcheck(
        fused.default, arguments, {"row_scales": case.row_scales}, test_utils=checks
    )


@on_ranks(2)
def test_one_graph_serves_any_number_of_rows(rank, device):
    compile_afresh()
    group = dist.new_group()

    @torch.compile(fullgraph=True, dynamic=True)
    def layers(x, weight, residual, scale, row_scales):
        return (
            all_reduce_rms_norm(x, weight, 1e-5, residual=residual, weight_offset=1.0),
            all_reduce_rms_norm(x, weight, scale=scale, group=group),
            all_reduce_rms_norm(x, weight, scale=0.25),
            all_reduce_rms_norm(x, weight, row_scales=row_scales),
            all_reduce_rms_norm(x[None], weight, parts=[1, 1]),
        )

    scale = torch.tensor([0.5], device=device)
    for rows in (3, 2, 100):
        case = Case(rank, 2, (rows, 64), device)
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            results = layers(case.input, case.weight, case.residual, scale, case.row_scales)
        case.check(results[0], 1e-5, case.residual, 1)
        case.check(results[1], scale=scale)
        case.check(results[2], scale=0.25)
        case.check(results[3], row_scales=case.row_scales)
        case.check(results[4])


@on_ranks(2)
def test_nothing_is_copied(rank):
    compile_afresh()

    def layers(x, weight, matrix, residual):
        x = all_reduce_rms_norm(x, weight, residual=residual) @ matrix
        return all_reduce_rms_norm(x, weight, residual=residual, out=x)

    case = Case(rank, 2, (4, 64), "cpu", torch.float32)
    matrix = torch.eye(64).roll(rank, 0)
    residual = case.residual.clone()
    expected = layers(case.input, case.weight, matrix, residual)
    result, source = compile_and_run(layers, case.input, case.weight, matrix, case.residual)
    assert_equal(result, expected)
    assert_equal(case.residual, residual)
    assert not re.search("cpp_fused|copy_|clone", source)


@on_ranks(2)
def test_ranks_that_use_the_results_differently_keep_the_order(rank):
    compile_afresh()

    def layers(x, weight, tall, taller):
        # It would save memory to make the later calls first, whose results do not stay large.
        first = all_reduce_rms_norm(tall @ x, weight)
        all_reduce_rms_norm(x, weight, 0.5)
        third = functional.all_reduce(x, "sum", dist.group.WORLD)
        last = all_reduce_rms_norm(taller @ x, weight, 0.25)
        small = taller.T @ last @ third
        return (first, small) if rank == 0 else (small,)

    case = Case(rank, 2, (8, 8), "cpu", torch.float32)
    arguments = (case.input, case.weight, torch.eye(500, 8), torch.eye(1000, 8))
    results, source = compile_and_run(layers, *arguments)
    calls = re.findall(r"^ +torch\.ops\.\w+\.all_reduce.*", source, re.MULTILINE)
    assert [re.search(r"1e-06|0\.2?5|'sum'|$", call)[0] for call in calls[1:]] == [
        "0.5",
        "'sum'",
        "0.25",
    ]
    for result, expected in zip(results, layers(*arguments), strict=True):
        assert_equal(result, expected)


@on_ranks(1)
def test_autograd_is_refused(rank):
    compile_afresh()
    case = Case(rank, 1, (3, 16), "cpu")
    weight = torch.nn.Parameter(case.weight)
    with pytest.raises(RuntimeError, match="weight requires grad"):
        torch.compile(all_reduce_rms_norm, fullgraph=True)(case.input, weight)

    @torch.compile(fullgraph=True)
    def without_grad(x):
        with torch.no_grad():
            return all_reduce_rms_norm(x, weight)

    case.check(without_grad(case.input))
