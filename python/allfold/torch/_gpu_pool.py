"""GPU memory that peers use in place, as a pool of PyTorch's caching allocator."""

import ctypes
import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

_pools: dict[int, Any] = {}


def install(module: ModuleType) -> None:
    module.set_gpu_pool(functools.partial(_allocate, module))


def _allocate(module: ModuleType, size: int, index: int) -> Any:
    with torch.cuda.device(index):
        if not _has_pools() or torch.cuda.is_current_stream_capturing():
            return torch.empty(size, dtype=torch.uint8, device="cuda")
        index = torch.cuda.current_device()
        pool = _pools.get(index)
        if pool is None:
            # PyTorch 2.10 would still turn to a pool after it is dropped.
            is_spare = torch.__version__ >= "2.11"
            pool = _pools[index] = torch.cuda.MemPool(_allocator(module), use_on_oom=is_spare)
        with torch.cuda.use_mem_pool(pool):
            return torch.empty(size, dtype=torch.uint8, device="cuda")


@functools.cache
def _has_pools() -> bool:
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    is_expandable = "expandable_segments:true" in settings.replace(" ", "").lower()
    return bool(torch.cuda.get_allocator_backend() == "native") and not is_expandable


@functools.cache
def _allocator(module: ModuleType) -> Any:
    for name in ("_cuda_emptyCache", "_accelerator_emptyCache"):
        setattr(torch._C, name, _dropping_pools(getattr(torch._C, name)))
    allocator = torch._C._cuda_customAllocator(*module.GPU_ALLOCATOR)
    # Tensors may outlive this module at exit, and freeing a pool then would wait for peers.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((allocator, _pools)))
    return allocator


def _dropping_pools(empty_cache: Callable[[], None]) -> Callable[[], None]:
    """PyTorch frees the unused memory of a pool only once that is dropped. Its tensors live on."""

    def drop_and_empty() -> None:
        if not torch.cuda.is_current_stream_capturing():
            _pools.clear()
        empty_cache()

    return drop_and_empty
