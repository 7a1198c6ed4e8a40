"""Defines `torch.ops.allfold`. The compiled back end adds the kernels when it is loaded."""

import functools
import itertools
import sys
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _register_process_group, _resolve_process_group
from torch.distributed.device_mesh import DeviceMesh

_FUSED = (
    "(Tensor input, Tensor(a!) output, Tensor weight, str group_name, float eps=1e-06,"
    " Tensor(b!)? residual=None, float weight_offset=0.0, {}? scale=None,"
    " Tensor(c!)? row_scales=None, int[]? parts=None) -> ()"
)
_SCHEMAS = {
    "all_reduce": "(Tensor input, Tensor(a!) output, str group_name, int[]? parts=None) -> ()",
    "all_reduce_rms_norm": _FUSED.format("Tensor"),
    "all_reduce_rms_norm.number": _FUSED.format("float"),
}

_library = torch.library.Library("allfold", "DEF")
_standalone_groups: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_standalone_numbers = itertools.count()


def all_reduce_rms_norm(
    input: torch.Tensor,
    weight: torch.Tensor,
    eps: float = 1e-6,
    *,
    residual: torch.Tensor | None = None,
    weight_offset: float = 0.0,
    scale: torch.Tensor | float | None = None,
    row_scales: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    group: dist.ProcessGroup | DeviceMesh | None = None,
    parts: Sequence[int] | None = None,
) -> torch.Tensor:
    """Sums the rows of `input` over `group`, adds the sum to `residual`, and applies RMSNorm.

    `weight`, `residual` and `scale` must hold the same values on every rank. With `scale`, or with
    `row_scales` to receive a scale for each row, the result is float8_e4m3fn. It is written to
    `out`, which may be `input`, or else to a new tensor. `group` defaults to the world.

    `parts` has each rank's number of parts. The first dimension of `input` then counts this rank's,
    and the result has the shape of one part and the type of `weight`.
    """
    name = resolve_group(group).group_name
    if eps is None:
        raise ValueError("allfold: eps is None; pass the number that the model's RMSNorm uses")
    if out is None:
        dtype = weight.dtype if scale is None and row_scales is None else torch.float8_e4m3fn
        out = input.new_empty(input.shape if parts is None else input.shape[1:], dtype=dtype)
    overloads = torch.ops.allfold.all_reduce_rms_norm
    fused = overloads.default if isinstance(scale, torch.Tensor) else overloads.number
    fused(input, out, weight, name, eps, residual, weight_offset, scale, row_scales, parts)
    return out


def resolve_group(group: dist.ProcessGroup | DeviceMesh | None) -> dist.ProcessGroup:
    if group is None:
        group = dist.group.WORLD
    if isinstance(group, DeviceMesh):
        group = group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            "allfold: there is no process group; call init_process_group first, or pass a group"
            " that this rank belongs to"
        )
    return group


def install(module: ModuleType) -> None:
    module.register_operators(_find_backend)


def name_standalone(group: dist.ProcessGroup) -> None:
    """Operators find a group by its name, and PyTorch names only the groups that it makes."""
    name = f"allfold-{next(_standalone_numbers)}"
    group._set_group_name(name)
    _standalone_groups[name] = group


def _find_backend(group_name: str, device: str) -> Any:
    try:
        group = _resolve_process_group(group_name)
    except RuntimeError:
        group = _standalone_groups.get(group_name)
        if group is None:
            raise dist.DistBackendError(
                f"allfold: group_name is {group_name!r}, but no process group has that name;"
                " pass a group's `group_name`"
            ) from None
        _register_process_group(group_name, group)
    return backend_of(group, device)


def backend_of(group: dist.ProcessGroup, device: str) -> Any:
    server = "has no back end"
    if torch.device(device) in group._device_types:
        backend = group._get_backend(torch.device(device))
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each back end.
        backend = getattr(backend, "wrapped_pg", backend)
        if type(backend).__module__ == "_allfold_backend":
            return backend
        server = f"uses {backend.name()}"
    raise dist.DistBackendError(
        f"allfold: process group {group.group_name!r} {server} for {device} tensors, but this"
        ' operator needs Allfold; make a group with new_group(backend="allfold")'
    )


def _refuse(operator: Any, *arguments: Any, **keywords: Any) -> None:
    """Runs where the back end has no kernel, which includes every call before it is loaded."""
    named = _by_name(operator, arguments, keywords)
    _find_backend(named["group_name"], named["input"].device.type)
    raise dist.DistBackendError(f"allfold: {operator} takes only dense CPU and CUDA tensors")


def _by_name(operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, arguments, strict=False)) | keywords


def _trace(operator: Any, *arguments: Any, **keywords: Any) -> None:
    """Stands in for a kernel under `torch.compile`."""
    for name, value in _by_name(operator, arguments, keywords).items():
        if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise dist.DistBackendError(
                f"allfold: {name} requires grad, but this operator has no derivative; call it"
                " under torch.no_grad() or torch.inference_mode()"
            )
    # Importing Inductor takes seconds, so this waits until something else has done that.
    if "torch._inductor.lowering" in sys.modules:
        _lower_as_collective(operator)


@functools.cache
def _lower_as_collective(operator: Any) -> None:
    """Inductor reorders kernels to save memory, but keeps collectives in the program's order."""
    from torch._inductor import ir, lowering

    def lower(*arguments: Any, **keywords: Any) -> None:
        ir._CollectiveKernel.create(operator, *arguments, **keywords)

    lowering.add_needs_realized_inputs(operator)
    lowering.register_lowering(operator, type_promotion_kind=None)(lower)


def _define(name: str, schema: str) -> None:
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    _library.define(name + schema, tags=tags)
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.allfold, packet), overload or "default")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    _library.impl(name, functools.partial(_refuse, operator), "CompositeExplicitAutograd")
    torch.library.register_fake(operator, functools.partial(_trace, operator), lib=_library)
    # The other ranks need the call even if this one drops its results.
    torch.fx.node.has_side_effect(operator)
    torch.fx.node.has_side_effect(operator.overloadpacket)


for _name, _schema in _SCHEMAS.items():
    _define(_name, _schema)
