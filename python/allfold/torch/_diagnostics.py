"""A process group's statistics, and comparing its ranks' tensors. See docs/debugging.md."""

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
    """
    if hasattr(tensor, "to_local") and hasattr(tensor, "placements"):
        if group is None and not all(each.is_replicate() for each in tensor.placements):
            raise ValueError(
                f"allfold: a DTensor with the placements {tensor.placements} differs between ranks"
                " by design; pass the group of the ranks that hold the same shard"
            )
        tensor = tensor.to_local()
    backend = _operators.backend_of(_operators.resolve_group(group), tensor.device.type)
    detached = tensor.detach()
    if found := _backend.load().check_equal(backend, detached._cdata):
        message, ranks, call = found
        raise DivergenceError(message.decode(errors="backslashreplace"), ranks, call)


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
