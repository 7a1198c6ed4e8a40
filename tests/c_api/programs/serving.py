"""What serving engines ask of the preloaded library, for `allfold run --nccl -n 2` on a GPU."""

import ctypes
import os
import struct
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import torch

RANK = int(os.environ["ALLFOLD_RANK"])
FLOAT32, SUM, INVALID_USAGE = 7, 0, 5
SUSPEND_MEM, STAT_SUSPEND, STAT_SUSPENDED = 1, 0, 1

nccl = ctypes.CDLL(None)
nccl.ncclGetLastError.restype = ctypes.c_char_p
driver = ctypes.CDLL("libcuda.so.1")


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_byte * 128),)


def ok(result):
    assert result == 0, nccl.ncclGetLastError(None).decode()


def all_reduce(comm, values):
    at, stream = c_void_p(values.data_ptr()), c_void_p(torch.cuda.current_stream().cuda_stream)
    return nccl.ncclAllReduce(at, at, c_size_t(values.numel()), FLOAT32, SUM, comm, stream)


def capture(comm, values):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        ok(all_reduce(comm, values))
    return graph


def check_replay(graph, values):
    values.fill_(RANK + 1)
    graph.replay()
    assert values.eq(3).all()


def statistic(comm, which):
    value = c_uint64()
    ok(nccl.ncclCommMemStats(comm, which, byref(value)))
    return value.value


def check_sleep_mode(comm):
    buffers = [torch.empty(count, device="cuda") for count in (8, 1 << 22)]
    graphs = [capture(comm, values) for values in buffers]
    assert statistic(comm, STAT_SUSPEND) > 0
    for _ in range(2):
        ok(nccl.ncclCommSuspend(comm, SUSPEND_MEM))
        assert statistic(comm, STAT_SUSPENDED) == 1
        assert all_reduce(comm, buffers[0]) == INVALID_USAGE
        ok(nccl.ncclCommResume(comm))
        for graph, values in zip(graphs, buffers, strict=True):
            check_replay(graph, values)


def check_capture_order(comm):
    """The ranks capture in different orders, and one captures a call twice."""
    buffers = [torch.empty(count, device="cuda") for count in (8, 16)]
    graphs = {index: capture(comm, buffers[index]) for index in ([0, 1], [1, 0, 1])[RANK]}
    for index, values in enumerate(buffers):
        check_replay(graphs[index], values)


def check_exported_memory(_comm):
    memory, handle, descriptor = c_void_p(), c_uint64(), c_int(-1)
    ok(nccl.ncclMemAlloc(byref(memory), c_size_t(1000)))
    assert driver.cuMemRetainAllocationHandle(byref(handle), memory) == 0
    assert driver.cuMemExportToShareableHandle(byref(descriptor), handle, 1, c_uint64(0)) == 0
    os.close(descriptor.value)
    assert driver.cuMemRelease(handle) == 0
    ok(nccl.ncclMemFree(memory))


def check_properties(comm):
    properties = ctypes.create_string_buffer(struct.pack("NII", 152, 0xCAFEBEEF, 23203), 152)
    ok(nccl.ncclCommQueryProperties(comm, properties))
    rank, size, cuda_device, nvml_device = struct.unpack_from("4i", properties, 16)
    assert (rank, size, cuda_device) == (RANK, 2, 0)
    assert nvml_device == torch.cuda._get_nvml_device_index(0)


def main():
    comm = c_void_p()
    unique_id = UniqueId.from_buffer_copy(bytes.fromhex(os.environ["ALLFOLD_ID"]))
    ok(nccl.ncclCommInitRank(byref(comm), 2, unique_id, RANK))
    torch.cuda.init()
    for check in (check_sleep_mode, check_capture_order, check_exported_memory, check_properties):
        check(comm)
        print(check.__name__, "passed", flush=True)


main()
