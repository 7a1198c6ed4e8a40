"""vLLM's device communicators, with Allfold behind the collectives of tensor-parallel groups."""

from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.distributed.utils import get_distributed_timeout_or_none
from vllm.logger import init_logger

import allfold.torch  # noqa: F401
from _allfold_torch import NAME

# vLLM prints only the loggers below its own.
_logger = init_logger("vllm.allfold")


class _TensorParallel(DeviceCommunicatorBase):  # type: ignore[misc]
    """Its `device_group` is a process group of Allfold's PyTorch back end.

    That back end holds the stream of a failed call, so no token is sampled from its output.
    """

    #: The communicator of vLLM's platform.
    stock: type[Any]

    def __new__(cls, *arguments: Any, unique_name: str = "", **keywords: Any) -> Any:
        if unique_name.partition(":")[0] == "tp":
            return super().__new__(cls)
        return cls.stock(*arguments, unique_name=unique_name, **keywords)

    def __init__(self, *arguments: Any, unique_name: str, **keywords: Any) -> None:
        # Under another name, vLLM sets up none of its own all-reduce kernels.
        super().__init__(*arguments, unique_name=f"{NAME}_{unique_name}", **keywords)
        self.unique_name = unique_name
        self.device_group = dist.new_group(
            self.ranks,
            get_distributed_timeout_or_none(),
            NAME,
            use_local_synchronization=True,
            group_desc=unique_name,
        )
        self._group_name = self.device_group.group_name
        # The first call on a GPU sets it up, which cannot happen while a graph is captured.
        self.all_reduce(torch.zeros(1, device=self.device))
        _logger.info("Allfold serves the collectives of %s, on ranks %s", unique_name, self.ranks)

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        output = input_.new_empty(input_.shape)
        torch.ops.allfold.all_reduce.default(input_, output, self._group_name)
        return output

    # Unlike the platforms' own, these use `device_group`.
    all_gather = DeviceCommunicatorBase.all_gather
    reduce_scatter = DeviceCommunicatorBase.reduce_scatter
    reduce_scatterv_into_output = DeviceCommunicatorBase.reduce_scatterv_into_output

    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if not isinstance(input_, torch.Tensor):
            return [self.all_gatherv(each, dim, sizes) for each in input_]
        if sizes is None:
            return self.all_gather(input_, dim)
        own = input_.movedim(dim, 0)
        output = own.new_empty((sum(sizes), *own.shape[1:]))
        dist.all_gather(list(output.split(sizes)), own, self.device_group)
        return output.movedim(0, dim).contiguous()

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        if sizes is None:
            return self.reduce_scatter(input_, dim)
        pieces = list(input_.split(sizes, dim))
        output = input_.new_empty(pieces[self.rank_in_group].shape)
        dist.reduce_scatter(output, pieces, group=self.device_group)
        return output

    def destroy(self) -> None:
        super().destroy()
        if self.device_group is not None:
            dist.destroy_process_group(self.device_group)
            self.device_group = None


class AllfoldCpuCommunicator(_TensorParallel, CpuCommunicator):  # type: ignore[misc]
    stock = CpuCommunicator


class AllfoldCudaCommunicator(_TensorParallel, CudaCommunicator):  # type: ignore[misc]
    """vLLM's graph capture insists on a `CudaCommunicator`."""

    stock = CudaCommunicator
