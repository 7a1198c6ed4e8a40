"""Sends one rank's training state to the ranks that lack it."""

import io
import pickle
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map, tree_map_only

import allfold


class Transfer:
    """Broadcasts from `root`. A rank that has the state already keeps its own, whatever fails."""

    def __init__(
        self, comm: allfold.Communicator, device: torch.device, root: int, lacks_state: bool
    ) -> None:
        self._comm = comm
        self._device = device
        self._root = root
        self._lacks_state = lacks_state
        self._discarded = torch.empty(0, dtype=torch.uint8, device=device)

    def tensor(self, tensor: torch.Tensor) -> None:
        """In place. Ranks that do not lack the state may pass a tensor on the meta device."""
        if tensor.numel() == 0:
            return
        if self._lacks_state:
            is_direct = tensor.device == self._device and tensor.is_contiguous()
            target = tensor.detach() if is_direct else self._staging(tensor)
            self._comm.broadcast(_bytes_of(target), _bytes_of(target), root=self._root)
            if not is_direct:
                tensor.detach().copy_(target)
            return
        if len(self._discarded) < tensor.nbytes:
            self._discarded = self._discarded.new_empty(tensor.nbytes)
        source = discarded = self._discarded[: tensor.nbytes]
        if self._comm.rank == self._root:
            source = _bytes_of(tensor.detach().to(self._device).contiguous())
        self._comm.broadcast(source, discarded, root=self._root)

    def tree(self, own: Any) -> Any:
        """The root's nested containers of tensors and plain values, for a rank that lacks them."""
        is_root = self._comm.rank == self._root
        sources: list[torch.Tensor] = []
        outline = self._bytes(_outline(own, sources) if is_root else b"")
        try:
            tree, on_cpu = torch.load(io.BytesIO(outline), weights_only=True)
        except pickle.UnpicklingError as error:
            raise allfold.InvalidArgumentError(
                "a state_dict() holds an object that torch.load(weights_only=True) refuses"
            ) from error
        places = iter(enumerate(on_cpu))

        def move(shape: torch.Tensor) -> torch.Tensor:
            index, is_on_cpu = next(places)
            tensor = sources[index] if is_root else shape
            if self._lacks_state:
                tensor = torch.empty_like(shape, device="cpu" if is_on_cpu else self._device)
            self.tensor(tensor)
            return tensor

        return tree_map_only(torch.Tensor, move, tree)

    def _bytes(self, own: bytes) -> bytes:
        size = torch.tensor([len(own)], device=self._device)
        self._comm.broadcast(size, size, root=self._root)
        self._comm.synchronize()
        data = torch.from_numpy(np.frombuffer(own.ljust(int(size)), np.uint8).copy())
        data = data.to(self._device)
        self._comm.broadcast(data, data, root=self._root)
        self._comm.synchronize()
        return bytes(data.cpu().numpy())

    def _staging(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _outline(tree: Any, tensors: list[torch.Tensor]) -> bytes:
    """All but the contents of the tensors, which it lists in `tensors`."""

    def without_contents(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
            return torch.empty_like(leaf, device="meta")
        return leaf.item() if isinstance(leaf, np.generic) else leaf

    shapes = tree_map(without_contents, tree)
    file = io.BytesIO()
    torch.save((shapes, [each.is_cpu for each in tensors]), file)
    return file.getvalue()
