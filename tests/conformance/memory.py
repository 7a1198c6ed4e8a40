"""The kinds of memory that a caller can pass, behind one interface. Offsets are in bytes."""

import functools

import numpy as np

import allfold


class Memory:
    @functools.cached_property
    def accumulators(self) -> dict:
        """Those that calls on this memory have made, by their inputs."""
        return {}


class NumpyMemory(Memory):
    def __init__(self, size: int):
        spare = np.empty(size + 64, np.uint8)
        self._bytes = spare[-spare.ctypes.data % 64 :][:size]

    def view(self, dtype: np.dtype, count: int, offset: int) -> np.ndarray:
        return self._bytes[offset : offset + count * dtype.itemsize].view(dtype)

    def write(self, values: np.ndarray, offset: int = 0) -> None:
        self.view(values.dtype, values.size, offset)[:] = values

    def read(self, size: int, offset: int = 0) -> np.ndarray:
        return self._bytes[offset : offset + size].copy()


class AllocatedMemory(Memory):
    """From Allfold's allocator: on a GPU, or host memory that other processes read in place."""

    def __init__(self, size: int, device: str):
        self._buffer = allfold.mem_alloc(size, device)

    def view(self, dtype: np.dtype, count: int, offset: int):
        return self._buffer.view(dtype, count, offset)

    def write(self, values: np.ndarray, offset: int = 0) -> None:
        self.view(values.dtype, values.size, offset).copy_from(values)

    def read(self, size: int, offset: int = 0) -> np.ndarray:
        values = np.empty(size, np.uint8)
        self.view(values.dtype, size, offset).copy_to(values)
        return values


class TensorMemory(Memory):
    """A GPU's memory from another allocator."""

    def __init__(self, size: int, device: str):
        import torch

        self._torch = torch
        self._bytes = torch.empty(size, dtype=torch.uint8, device=str(device))

    def view(self, dtype: np.dtype, count: int, offset: int):
        torch_type = getattr(self._torch, dtype.name)
        if count == 0:
            return self._bytes.new_empty(0, dtype=torch_type)
        return self._bytes[offset : offset + count * dtype.itemsize].view(torch_type)

    def write(self, values: np.ndarray, offset: int = 0) -> None:
        self.view(values.dtype, values.size, offset).copy_(self._torch.from_numpy(values))
        self._torch.cuda.current_stream().synchronize()

    def read(self, size: int, offset: int = 0) -> np.ndarray:
        return self._bytes[offset : offset + size].cpu().numpy()


def ordinary(size: int, device: str) -> NumpyMemory | TensorMemory:
    return NumpyMemory(size) if device == "cpu" else TensorMemory(size, device)


def allocate(size: int, device: str, shared: bool = False) -> NumpyMemory | AllocatedMemory:
    return AllocatedMemory(size, device) if shared or device != "cpu" else NumpyMemory(size)
