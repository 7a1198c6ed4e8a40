"""Which parts a rank holds, how it runs them, and the sums over all ranks' parts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh

from allfold.torch._dealing import MOST_PARTS, even_shares
from allfold.torch._operators import resolve_group
from allfold.torch.tensor_parallel._layout import packed

Result = TypeVar("Result")
Group: TypeAlias = dist.ProcessGroup | DeviceMesh | None

_MOST_STREAMS = 8


class Partition:
    """Deals `parts` out to the ranks of `group`, in order and as evenly as they go."""

    def __init__(self, parts: int, group: Group, threads: int) -> None:
        self.group = resolve_group(group)
        ranks, rank = self.group.size(), self.group.rank()
        if not isinstance(parts, int) or not ranks <= parts <= MOST_PARTS:
            raise ValueError(
                f"allfold: parts is {parts!r}, but must be an integer from the number of ranks,"
                f" {ranks}, to {MOST_PARTS}"
            )
        if not isinstance(threads, int) or threads < 1:
            raise ValueError(f"allfold: threads is {threads!r}, but must be a positive integer")
        self.parts, self.threads = parts, threads
        self.counts = even_shares(parts, ranks)
        #: The numbers of this rank's parts.
        self.own = range(sum(self.counts[:rank]), sum(self.counts[: rank + 1]))

    def __deepcopy__(self, memo: object) -> "Partition":
        """A copy of a model uses the same process group."""
        return self

    def check(self, device: torch.device) -> None:
        """Refuses the settings under which a result would depend on the number of ranks."""
        if torch.compiler.is_compiling():
            # Dynamo would swallow an error that is raised while it traces.
            torch.compiler.disable(_refuse_compiling)()
        if device.type == "cpu" and torch.get_num_threads() != self.threads:
            raise RuntimeError(
                f"allfold: PyTorch uses {torch.get_num_threads()} threads, but this layer was made"
                f" with threads={self.threads}. The CPU's results depend on that number, which"
                f" launchers set by the number of ranks; call torch.set_num_threads({self.threads})"
            )

    def run(self, compute: Callable[[int], Result], device: torch.device) -> list[Result]:
        """Calls `compute` with the index of each of this rank's parts, from 0.

        In a CUDA graph the parts run side by side, since one of them does not fill the GPU.
        """
        count = len(self.own)
        is_captured = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if not is_captured or torch.is_grad_enabled():
            return [compute(index) for index in range(count)]
        # The waits at both ends also keep the allocator from reusing memory across these streams.
        current = torch.cuda.current_stream(device)
        streams = [current, *_side_streams(device)][:count]
        for stream in streams[1:]:
            stream.wait_stream(current)
        results = []
        for index in range(count):
            with torch.cuda.stream(streams[index % len(streams)]):
                results.append(compute(index))
        for stream in streams[1:]:
            current.wait_stream(stream)
        return results

    def share(self, replicated: torch.Tensor) -> Sequence[torch.Tensor]:
        """The tensor, once for each of this rank's parts. Its gradient is the sum over all."""
        shared: Sequence[torch.Tensor] = _Share.apply(self, replicated)
        return shared

    def sum(self, terms: Sequence[torch.Tensor]) -> torch.Tensor:
        """Of all ranks' parts, given this rank's. Each receives the gradient of the sum."""
        return _Sum.apply(self, *terms)

    def _all_reduce(self, terms: Sequence[torch.Tensor]) -> torch.Tensor:
        stacked = torch.stack(terms) if len(terms) > 1 else terms[0][None]
        total = stacked.new_empty(stacked.shape[1:])
        torch.ops.allfold.all_reduce.default(stacked, total, self.group.group_name, self.counts)
        return total


def _refuse_compiling() -> None:
    raise RuntimeError(
        "allfold: a tensor-parallel layer cannot run under torch.compile, whose kernels would"
        " depend on how many parts a rank holds; capture a CUDA graph instead"
    )


@functools.cache
def _side_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(_MOST_STREAMS - 1)]


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, partition: Partition, replicated: torch.Tensor) -> Any:
        context.partition = partition
        return tuple(replicated.view_as(replicated) for _ in partition.own)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, context.partition._all_reduce(gradients)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, partition: Partition, *terms: torch.Tensor) -> torch.Tensor:
        context.count = len(terms)
        return partition._all_reduce(terms)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *[packed(gradient)] * context.count
