"""Devices and streams, as callers and their frameworks name them."""

import operator
import sys
from typing import Any

from allfold import _core
from allfold._errors import InvalidArgumentError
from allfold._limits import show

#: The index of the CPU among the devices.
CPU = -1

# CUDA's handle for the legacy default stream. To Allfold, 0 means the same.
LEGACY_STREAM = 1


class Device(str):
    """`"cpu"` or `"cuda:1"`. It is a string, so torch takes it as a device too."""

    __slots__ = ()

    @property
    def device_id(self) -> int:
        """The GPU's index; -1 for the CPU."""
        return int(self.partition(":")[2] or CPU)


def device_name(index: int) -> str:
    return "cpu" if index == CPU else f"cuda:{index}"


def to_device(device: object) -> Device:
    """From a name, a GPU's index, or a device of torch, CuPy or cuda.core. None is the default."""
    if device is None:
        return default_device()
    if isinstance(device, str) or type(device).__module__ == "torch":
        return Device(_core.parse_device(str(device)))
    index: Any = getattr(device, "device_id", getattr(device, "id", device))
    if isinstance(index, bool) or not hasattr(index, "__index__"):
        raise InvalidArgumentError(f'device is {device!r}, not "cpu", "cuda" or a GPU\'s index')
    return Device(_core.parse_device(f"cuda:{show(operator.index(index))}"))


def default_device() -> Device:
    """ALLFOLD_DEVICE if it is set, else the current GPU, else the CPU."""
    return Device(_core.default_device())


def gpu_count() -> int:
    """The GPUs that this process sees: 0 without a driver, or in a build without CUDA."""
    return _core.gpu_count()


def instruction_sets() -> list[str]:
    """The reduction kernels that this CPU runs, best first."""
    return _core.instruction_sets()


def stream_handle(stream: Any) -> int:
    """The cudaStream_t of an integer, or of a stream of torch, CuPy or cuda.core."""
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not isinstance(handle, int) or not 0 <= handle < 1 << 64:
        raise InvalidArgumentError(f"stream is {show(stream)}, not a CUDA stream or its handle")
    return 0 if handle == LEGACY_STREAM else handle


def torch_stream(device: int) -> int:
    torch = sys.modules["torch"]
    # The public function builds a Stream object, which costs more than the rest of a call.
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    handle: int = quick(device) if quick else torch.cuda.current_stream(device).cuda_stream
    return handle


def cupy_stream(device: int) -> int:
    return stream_handle(sys.modules["cupy"].cuda.get_current_stream(device).ptr)


def choose_stream(stream: object, device: int) -> int:
    """For a call whose buffers imply no stream: the caller's, else a framework's current one."""
    if stream is not None:
        return stream_handle(stream)
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and (current := torch_stream(device)):
        return current
    return cupy_stream(device) if "cupy" in sys.modules else 0
