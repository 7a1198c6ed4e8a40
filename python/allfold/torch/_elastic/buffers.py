"""Keeps a model's buffers, such as BatchNorm's statistics, independent of the dealing.

Every micro-batch starts from the buffers that the step began with. The step ends with those that
micro-batch 0 left, much as DDP keeps rank 0's.
"""

import torch

import allfold

_ALIGNMENT = 16


def _layout(tensor: torch.Tensor | None) -> str:
    return "None" if tensor is None else f"{tuple(tensor.shape)} of {tensor.dtype}"


def is_expanded(tensor: torch.Tensor) -> bool:
    """Its elements share memory, so nothing can write to it."""
    return any(n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True))


class _Copy:
    """Room for tensors in one array of bytes."""

    def __init__(self, tensors: list[torch.Tensor], device: torch.device) -> None:
        sizes = [-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors]
        self.flat = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        self._views = [
            piece[: each.nbytes].view(each.dtype).view(each.shape)
            for piece, each in zip(self.flat.split(sizes), tensors, strict=True)
        ]
        # A GPU copies tensors of one type in one kernel.
        self._by_type: dict[torch.dtype, list[int]] = {}
        for index, each in enumerate(tensors):
            self._by_type.setdefault(each.dtype, []).append(index)

    def read(self, tensors: list[torch.Tensor]) -> None:
        self._copy(self._views, tensors)

    def write(self, tensors: list[torch.Tensor]) -> None:
        self._copy(tensors, self._views)

    def _copy(self, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        with torch.no_grad():
            for indices in self._by_type.values():
                torch._foreach_copy_([targets[i] for i in indices], [sources[i] for i in indices])


class Buffers:
    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        #: The full name, the module's table of buffers and the key in it.
        self._places = [
            (f"{path}.{key}".lstrip("."), module._buffers, key)
            for path, module in model.named_modules()
            for key in module._buffers
        ]
        self._bound = [table[key] for _, table, key in self._places]
        self._writable = [
            index
            for index, each in enumerate(self._bound)
            if each is not None and not is_expanded(each)
        ]
        self._tensors = self._select(self._bound)
        self._before, self._after_first, self._next = (
            _Copy(self._tensors, device) for _ in range(3)
        )

    def begin(self) -> None:
        self._bound = self._current()
        self._tensors = self._select(self._bound)
        self._before.read(self._tensors)

    def restore(self, micro_batch: int) -> None:
        """Undoes a micro-batch, which may also have bound other tensors to the names."""
        current = self._current()
        if micro_batch == 0:
            self._after_first.read(self._select(current))
        for (_, table, key), tensor in zip(self._places, self._bound, strict=True):
            table[key] = tensor
        self._before.write(self._tensors)

    def broadcast(self, comm: allfold.Communicator) -> None:
        """Rank 0 always has micro-batch 0."""
        if self._tensors:
            comm.broadcast(self._after_first.flat, self._next.flat, root=0)

    def advance(self) -> None:
        self._next.write(self._tensors)

    def _select(self, tensors: list[torch.Tensor | None]) -> list[torch.Tensor]:
        return [tensors[index] for index in self._writable]

    def _current(self) -> list[torch.Tensor | None]:
        current = [table[key] for _, table, key in self._places]
        for (name, _, _), old, new in zip(self._places, self._bound, current, strict=True):
            if new is not old and _layout(new) != _layout(old):
                raise allfold.UsageError(
                    f"the buffer {name} changed from {_layout(old)} to {_layout(new)}; if it is a "
                    "cache, fill it with a forward pass before making the trainer"
                )
        return current
