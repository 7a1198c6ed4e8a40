"""Moves parts into and out of a larger tensor, without a trace of it in their memory layout.

Libraries choose kernels by strides and alignment, and those of a slice depend on how many parts
its rank holds.
"""

from collections.abc import Sequence
from typing import Any

import torch

#: In bytes: the most that the CPU's libraries and cuBLAS take into account.
_CPU_ALIGNMENT, _GPU_ALIGNMENT = 64, 256


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """With the strides and alignment of a new tensor. It is a copy only if it has to be."""
    alignment = _CPU_ALIGNMENT if tensor.is_cpu else _GPU_ALIGNMENT
    if tensor.is_contiguous() and tensor.data_ptr() % alignment == 0:
        # `is_contiguous` ignores the strides of dimensions of size 1, which this sets.
        return tensor.view(-1).view(tensor.shape)
    return tensor.clone(memory_format=torch.contiguous_format)


def concatenate(parts: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    """Like `torch.cat`, but each part receives a packed gradient."""
    return _Concatenate.apply(dim, *parts)


class _Concatenate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, dim: int, *parts: torch.Tensor) -> torch.Tensor:
        context.dim, context.sizes = dim, [part.shape[dim] for part in parts]
        return torch.cat(parts, dim) if len(parts) > 1 else parts[0]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *map(packed, gradient.split(context.sizes, context.dim))
