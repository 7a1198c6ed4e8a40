"""Tensor parallelism whose outputs and gradients have the same bits on any number of ranks.

A layer is cut into a fixed number of parts. Each part is computed by the same calls wherever it
lies, and Allfold sums the parts in a fixed order. docs/tensor-parallel.md is the manual.
"""

from allfold.torch.tensor_parallel._linear import ColumnParallelLinear, RowParallelLinear
from allfold.torch.tensor_parallel._models import parallelize
from allfold.torch.tensor_parallel._state import clip_grad_norm_, full_gradients, full_state_dict

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "clip_grad_norm_",
    "full_gradients",
    "full_state_dict",
    "parallelize",
]
