"""Sends one rank's training state to the ranks that lack it."""

import io
import re
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map

import allfold

#: What NumPy's arrays and scalars are pickled with, apart from those that hold objects.
_NUMPY = {
    bytes,
    np.dtype,
    np.ndarray,
    np.empty(0).__reduce__()[0],
    np.float32().__reduce__()[0],
    *(type(np.dtype(code)) for code in np.typecodes["All"] if code != "O"),
}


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
        tree, on_cpu = _read(outline)
        places = iter(enumerate(on_cpu))

        def move(shape: Any) -> Any:
            if not (isinstance(shape, torch.Tensor) and shape.is_meta):
                return shape
            index, is_on_cpu = next(places)
            tensor = sources[index] if is_root else shape
            if self._lacks_state:
                tensor = torch.empty_like(shape, device="cpu" if is_on_cpu else self._device)
            self.tensor(tensor)
            return tensor

        return tree_map(move, tree)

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


def is_dense(leaf: object) -> bool:
    """Whether it is a tensor whose memory holds just its elements."""
    return (
        isinstance(leaf, torch.Tensor)
        and leaf.layout == torch.strided
        and type(leaf).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not (leaf.is_quantized or leaf.is_meta or leaf.is_conj())
    )


def check_sendable(tree: Any) -> None:
    """Raises InvalidArgumentError, which names an entry that `Transfer.tree` cannot send."""
    if (reason := _why_unsendable(tree)) is None:
        return
    leaves = tree_flatten_with_path(tree)[0]
    places = (keystr(path) for path, leaf in leaves if _why_unsendable(leaf))
    raise allfold.InvalidArgumentError(
        f"the state{next(places, '')} cannot be sent to another rank ({reason}); a state_dict() "
        "may hold tensors, NumPy arrays and what torch.load(weights_only=True) accepts"
    )


def _why_unsendable(tree: Any) -> str | None:
    try:
        _read(_outline(tree, []))
    except Exception as error:
        refused = re.search(r"GLOBAL (\S+)", str(error))
        return f"it needs {refused[1]}" if refused else str(error)[:200]
    return None


def _read(outline: bytes) -> Any:
    # The block's end would also withdraw what the program has allowed.
    allowed: list[Any] = [*_NUMPY.difference(torch.serialization.get_safe_globals())]
    with torch.serialization.safe_globals(allowed):
        return torch.load(io.BytesIO(outline), weights_only=True)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _outline(tree: Any, tensors: list[torch.Tensor]) -> bytes:
    """All but the contents of the dense tensors, which it lists in `tensors`."""

    def without_contents(leaf: Any) -> object:
        if is_dense(leaf):
            tensors.append(leaf)
            return torch.empty_like(leaf, device="meta")
        if isinstance(leaf, torch.Tensor) and leaf.is_meta:
            raise allfold.InvalidArgumentError("a tensor on the meta device has no contents")
        return leaf

    shapes = tree_map(without_contents, tree)
    file = io.BytesIO()
    torch.save((shapes, [each.is_cpu for each in tensors]), file)
    return file.getvalue()
