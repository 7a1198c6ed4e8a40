"""Numbers that tell whether state has changed, and that are equal in all processes."""

import pickle
import zlib

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from allfold.torch._elastic.transfer import is_dense

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksums(tree: object, device: torch.device) -> list[int]:
    """One for each leaf of nested containers, with those of the dense tensors first."""
    leaves = tree_leaves(tree)
    sums = [_sum_of_bits(each).to(device) for each in leaves if is_dense(each)]
    others = [zlib.crc32(_contents(each)) for each in leaves if not is_dense(each)]
    return [*(torch.stack(sums).tolist() if sums else ()), *others]


def _sum_of_bits(tensor: torch.Tensor) -> torch.Tensor:
    values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    bits = values.view(_INTEGERS[values.element_size()])
    return bits.sum(dtype=bits.dtype).long()


def _contents(leaf: object) -> bytes:
    if isinstance(leaf, np.ndarray):
        return leaf.tobytes()
    if isinstance(leaf, torch.Tensor):
        return repr(leaf if leaf.is_meta else leaf.cpu()).encode()
    if isinstance(leaf, set):
        return repr(sorted(map(repr, leaf))).encode()
    return pickle.dumps(leaf)
