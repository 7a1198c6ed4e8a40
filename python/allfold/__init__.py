"""Exact, fast collective communication on CPUs and GPUs.

>>> comm = allfold.init()
>>> comm.allreduce(gradients, gradients, allfold.AVG)

docs/python.md is the manual.
"""

from allfold import _buffers, _core, _devices, _errors, _limits, _resources
from allfold._accumulator import Accumulator
from allfold._communicator import Choice, Communicator, Survivor, init
from allfold._devices import Device, default_device, gpu_count, instruction_sets
from allfold._errors import (
    AbortedError,
    CudaError,
    DivergenceError,
    Error,
    InvalidArgumentError,
    MismatchError,
    NcclInvalid,
    NonFiniteError,
    PeerLostError,
    ResourceError,
    TimeoutError,
    UsageError,
)
from allfold._groups import Request, group, group_end, group_start
from allfold._manager import Manager
from allfold._memory import Buffer, mem_alloc, mem_free
from allfold._nccl import CommShrinkFlag, CTAPolicy, NCCLConfig, Result, WindowFlag
from allfold._resources import CustomRedOp, RegisteredBufferHandle, RegisteredWindowHandle
from allfold._statistics import LinkStatistics, RankStatistics, Statistics
from allfold._types import DataType, Op
from allfold._unique_id import UniqueId, get_unique_id

_core.set_helpers(
    Op,
    _errors.from_library,
    _buffers.describe,
    _resources.describe_op,
    _devices.choose_stream,
    _limits.show,
)

__version__ = _core.version()

SUM = Op.SUM
PROD = Op.PROD
MAX = Op.MAX
MIN = Op.MIN
AVG = Op.AVG
BAND = Op.BAND
BOR = Op.BOR
BXOR = Op.BXOR

BOOL = DataType.BOOL
INT8 = DataType.INT8
UINT8 = DataType.UINT8
INT16 = DataType.INT16
UINT16 = DataType.UINT16
INT32 = DataType.INT32
UINT32 = DataType.UINT32
INT64 = DataType.INT64
UINT64 = DataType.UINT64
FLOAT8E4M3 = DataType.FLOAT8E4M3
FLOAT8E5M2 = DataType.FLOAT8E5M2
FLOAT16 = DataType.FLOAT16
BFLOAT16 = DataType.BFLOAT16
FLOAT32 = DataType.FLOAT32
FLOAT64 = DataType.FLOAT64
CHAR = DataType.CHAR
INT = DataType.INT
HALF = DataType.HALF
FLOAT = DataType.FLOAT
DOUBLE = DataType.DOUBLE

# nccl4py's names.
NcclRedOp = Op
NcclDataType = DataType

__all__ = [
    "AVG",
    "BAND",
    "BFLOAT16",
    "BOOL",
    "BOR",
    "BXOR",
    "CHAR",
    "DOUBLE",
    "FLOAT",
    "FLOAT8E4M3",
    "FLOAT8E5M2",
    "FLOAT16",
    "FLOAT32",
    "FLOAT64",
    "HALF",
    "INT",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "MAX",
    "MIN",
    "PROD",
    "SUM",
    "UINT8",
    "UINT16",
    "UINT32",
    "UINT64",
    "AbortedError",
    "Accumulator",
    "Buffer",
    "CTAPolicy",
    "Choice",
    "CommShrinkFlag",
    "Communicator",
    "CudaError",
    "CustomRedOp",
    "DataType",
    "Device",
    "DivergenceError",
    "Error",
    "InvalidArgumentError",
    "LinkStatistics",
    "Manager",
    "MismatchError",
    "NCCLConfig",
    "NcclDataType",
    "NcclInvalid",
    "NcclRedOp",
    "NonFiniteError",
    "Op",
    "PeerLostError",
    "RankStatistics",
    "RegisteredBufferHandle",
    "RegisteredWindowHandle",
    "Request",
    "ResourceError",
    "Result",
    "Statistics",
    "Survivor",
    "TimeoutError",
    "UniqueId",
    "UsageError",
    "WindowFlag",
    "default_device",
    "get_unique_id",
    "gpu_count",
    "group",
    "group_end",
    "group_start",
    "init",
    "instruction_sets",
    "mem_alloc",
    "mem_free",
]
