"""A process group's statistics, and comparing its ranks' tensors. See docs/debugging.md."""

from collections.abc import Sequence
from itertools import chain

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from allfold import _core
from allfold._errors import DivergenceError
from allfold._statistics import Statistics
from allfold.torch import _backend, _operators


def check_equal(tensor: torch.Tensor, group: dist.ProcessGroup | DeviceMesh | None = None) -> None:
    """Raises `allfold.DivergenceError` on every rank unless all pass the same bits.

    The error's `ranks` are the group's ranks that differ from the majority. The group stays usable.

    A mesh is compared along each dimension, and its ranks are counted row by row. Without a group,
    or with its own mesh, a DTensor is compared along the dimensions on which it is replicated.
    """
    if not isinstance(tensor, torch.Tensor):
        hint = "; call it for each of the parameters" * isinstance(tensor, torch.nn.Module)
        raise TypeError(f"allfold: check_equal takes a tensor, not {type(tensor).__name__}{hint}")
    local = _local_part(tensor)
    own_mesh = getattr(tensor, "device_mesh", None)
    if own_mesh is not None and hasattr(tensor, "placements") and group in (None, own_mesh):
        if own_mesh.get_coordinate() is None:
            return
        replicated = [index for index, each in enumerate(tensor.placements) if each.is_replicate()]
        error = _compare_in_mesh(local, own_mesh, replicated)
    elif isinstance(group, DeviceMesh):
        if group.get_coordinate() is None:
            raise ValueError("allfold: check_equal was given a mesh that this rank is not in")
        error = _compare_in_mesh(local, group, range(group.ndim))
    else:
        error = _compare(local, _operators.resolve_group(group))
    if error:
        raise error


def _local_part(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if hasattr(tensor, "to_local") and hasattr(tensor, "placements"):
        tensor = tensor.to_local()
    # The result of a functional collective is a wrapper without memory of its own.
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def _compare(tensor: torch.Tensor, group: dist.ProcessGroup) -> DivergenceError | None:
    backend = _operators.backend_of(group, tensor.device.type)
    if found := _backend.load().check_equal(backend, tensor._cdata):
        message, ranks, call = found
        return DivergenceError(message.decode(errors="backslashreplace"), ranks, call)
    return None


def _compare_in_mesh(
    tensor: torch.Tensor, mesh: DeviceMesh, dimensions: Sequence[int]
) -> DivergenceError | None:
    """Every rank of the mesh returns the same: of the errors, one that names the fewest ranks."""
    if not dimensions:
        return None
    groups = [mesh.get_group(index) for index in range(mesh.ndim)]
    if len(groups) == 1:
        return _compare(tensor, groups[0])
    errors = []
    for group in map(groups.__getitem__, dimensions):
        if error := _compare(tensor, group):
            order = mesh.mesh.flatten().tolist()
            places = (order.index(dist.get_global_rank(group, rank)) for rank in error.ranks)
            error.ranks = tuple(sorted(places))
            errors.append(error)
    for group in groups:
        gathered: list[list[DivergenceError]] = [[]] * group.size()
        dist.all_gather_object(gathered, errors, group)
        errors = sorted(chain(*gathered), key=lambda each: (len(each.ranks), each.ranks))[:1]
    return errors[0] if errors else None


def statistics(
    group: dist.ProcessGroup | DeviceMesh | None = None, device: torch.device | str | None = None
) -> Statistics:
    """`Communicator.statistics` for the group's collectives on tensors of `device`.

    The default is the GPU if the group has used one, and otherwise the CPU.
    """
    resolved = _operators.resolve_group(group)
    has_cuda = torch.device("cuda") in resolved._device_types
    kinds = [torch.device(device).type] if device is not None else ["cuda"] * has_cuda + ["cpu"]
    for kind in kinds:
        backend = _operators.backend_of(resolved, kind)
        if fields := _backend.load().with_communicator(
            backend, kind == "cuda", _core.statistics_of
        ):
            return Statistics.of(fields)
    raise ValueError("allfold: the process group has made no collective call on a GPU")
