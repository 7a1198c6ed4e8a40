"""GPU memory that peers use in place, as a pool of PyTorch's caching allocator."""

import ctypes
import functools
import os
from types import ModuleType
from typing import Any

import torch


def install(module: ModuleType) -> None:
    module.set_gpu_pool(functools.partial(_allocate, module))


def _allocate(module: ModuleType, size: int, index: int) -> Any:
    with torch.cuda.device(index):
        if not _has_pools() or torch.cuda.is_current_stream_capturing():
            return torch.empty(size, dtype=torch.uint8, device="cuda")
        with torch.cuda.use_mem_pool(_pool(module, torch.cuda.current_device())):
            return torch.empty(size, dtype=torch.uint8, device="cuda")


@functools.cache
def _has_pools() -> bool:
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    is_expandable = "expandable_segments:true" in settings.replace(" ", "").lower()
    return bool(torch.cuda.get_allocator_backend() == "native") and not is_expandable


@functools.cache
def _pool(module: ModuleType, index: int) -> Any:
    allocator = torch._C._cuda_customAllocator(*module.GPU_ALLOCATOR)
    pool = torch.cuda.MemPool(allocator)
    # It is never destroyed. That would wait for the GPU, where a call may be waiting for a peer.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((allocator, pool)))
    return pool
