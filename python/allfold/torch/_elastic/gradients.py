"""Averages the micro-batches' gradients, each micro-batch being one part."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

import allfold

#: A gradient with this many elements is added from where it lies. Smaller ones are packed first.
_OWN_BUCKET = 1 << 18


class _Bucket:
    """Parameters of one type, whose gradients are reduced as one array."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self.parameters = parameters
        sizes = [each.numel() for each in parameters]
        #: First each micro-batch's packed gradients, and then the average.
        self.flat = parameters[0].new_empty(sum(sizes))
        self.views = [
            piece.as_strided(each.shape, torch.empty_like(each, device="meta").stride())
            for piece, each in zip(self.flat.split(sizes), parameters, strict=True)
        ]

    def pack(self) -> torch.Tensor:
        """The parameters' gradients end to end, with zeros for those that have none."""
        views, gradients = [], []
        for view, parameter in zip(self.views, self.parameters, strict=True):
            gradient = parameter.grad
            if gradient is None:
                view.zero_()
            elif gradient.layout != torch.strided:
                raise allfold.UsageError(
                    f"a parameter of shape {tuple(view.shape)} has a sparse gradient; "
                    "make its embedding with sparse=False"
                )
            elif len(self.views) == 1 and gradient.stride() == view.stride():
                return gradient.detach().as_strided(self.flat.shape, (1,))
            else:
                views.append(view)
                gradients.append(gradient)
        if views:
            torch._foreach_copy_(views, gradients)
        return self.flat


def _buckets(parameters: Iterable[torch.Tensor]) -> list[_Bucket]:
    groups: dict[object, list[torch.Tensor]] = {}
    for each in parameters:
        groups.setdefault(id(each) if each.numel() >= _OWN_BUCKET else each.dtype, []).append(each)
    return [_Bucket(group) for group in groups.values()]


class Gradients:
    """For one communicator, one dealing of the micro-batches and one set of trained parameters."""

    def __init__(
        self, comm: allfold.Communicator, parameters: Sequence[torch.Tensor], parts: list[int]
    ) -> None:
        self.comm = comm
        self.parameters = parameters
        self._buckets = _buckets(each for each in parameters if each.numel() > 0)
        self._accumulators = [
            comm.accumulator(len(bucket.flat), bucket.flat.dtype, allfold.AVG, parts=parts)
            for bucket in self._buckets
        ]
        #: For each parameter, whether one of this rank's micro-batches has given it a gradient.
        self.used = [False] * len(parameters)

    def begin(self) -> None:
        self.used = [False] * len(self.parameters)
        for parameter in self.parameters:
            parameter.grad = None

    @contextlib.contextmanager
    def interruptible(self, check: Callable[[], None]) -> Iterator[None]:
        """A backward pass calls `check`, which may raise, after each large parameter.

        Only on the CPU, since a GPU's work is queued long before it runs.
        """
        with contextlib.ExitStack() as hooks:
            for each in self.parameters:
                if each.is_cpu and each.numel() >= _OWN_BUCKET:
                    hooks.enter_context(each.register_post_accumulate_grad_hook(lambda _: check()))
            yield

    def add(self) -> None:
        """Takes one micro-batch's gradients from the parameters."""
        with torch.no_grad():
            for bucket, accumulator in zip(self._buckets, self._accumulators, strict=True):
                accumulator.add(bucket.pack())
        for index, parameter in enumerate(self.parameters):
            if parameter.grad is not None:
                self.used[index] = True
                parameter.grad = None

    def reduce(self) -> None:
        for bucket, accumulator in zip(self._buckets, self._accumulators, strict=True):
            accumulator.allreduce(bucket.flat)

    def assign(self, used: Sequence[bool]) -> None:
        """Gives the parameters their averages. One that no micro-batch used keeps None."""
        skipped = {id(each) for each, flag in zip(self.parameters, used, strict=True) if not flag}
        for bucket in self._buckets:
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                parameter.grad = None if id(parameter) in skipped else view
