"""A stream and its graphs through CUDA's driver, which starts much sooner than PyTorch."""

import ctypes
from ctypes import byref, c_uint64, c_void_p

NON_BLOCKING, THREAD_LOCAL = 1, 1


class GpuStream:
    def __init__(self):
        self._driver = ctypes.CDLL("libcuda.so.1")
        context, self._stream = c_void_p(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self._call("cuCtxSetCurrent", context)
        self._call("cuStreamCreate", byref(self._stream), NON_BLOCKING)
        self.handle = self._stream.value

    def _call(self, function, *arguments):
        status = getattr(self._driver, function)(*arguments)
        assert status == 0, f"{function} gave {status}"

    def capture(self, calls):
        """Returns a function that replays what `calls` enqueues."""
        graph, executable = c_void_p(), c_void_p()
        self._call("cuStreamBeginCapture_v2", self._stream, THREAD_LOCAL)
        calls()
        self._call("cuStreamEndCapture", self._stream, byref(graph))
        self._call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
        return lambda: self._call("cuGraphLaunch", executable, self._stream)

    def synchronize(self):
        self._call("cuStreamSynchronize", self._stream)


class CpuStream:
    """Lets the same tests run on the CPU, where a replay makes the calls again."""

    handle = None

    def capture(self, calls):
        return calls

    def synchronize(self):
        pass


def stream_on(device):
    return CpuStream() if device == "cpu" else GpuStream()
