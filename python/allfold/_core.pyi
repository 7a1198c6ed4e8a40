"""The extension module, built from bindings/python."""

from collections.abc import Callable
from typing import TypedDict, final, type_check_only

from allfold._errors import Error

COMPLEX: int
TYPE_NAMES: list[str]
numpy_types: set[type]
torch_types: set[type]
codes_by_dtype: dict[object, int]

def set_helpers(
    op_type: type,
    make_error: Callable[[int, str, list[int], int], Exception],
    describe_buffer: Callable[[object, str, bool, int, object], tuple[object, ...]],
    describe_op: Callable[[object, int], tuple[float, object]],
    choose_stream: Callable[[object, int], int],
    show: Callable[[object], str],
    /,
) -> None: ...

@final
class ParsedOptions:
    @staticmethod
    def make(
        device: str | None,
        timeout: float | None,
        algorithm: object,
        protocol: object,
        instruction_set: object,
        relaxed: object,
        check_finite: object,
        name: bytes,
        /,
    ) -> ParsedOptions: ...

@final
class CommunicatorHandle:
    @staticmethod
    def none() -> CommunicatorHandle: ...
    @staticmethod
    def join(
        nranks: object, rank: object, id_hex: str, options: ParsedOptions, /
    ) -> CommunicatorHandle: ...
    @staticmethod
    def join_launch(options: ParsedOptions, /) -> CommunicatorHandle: ...
    @staticmethod
    def create_all(devices: list[str], options: ParsedOptions, /) -> list[CommunicatorHandle]: ...
    def is_held(self) -> bool: ...
    def rank(self) -> int: ...
    def size(self) -> int: ...
    def host_of(self, rank: object, /) -> int: ...
    def global_rank_of(self, rank: object, /) -> int: ...
    def name(self) -> str: ...
    def statistics(self) -> StatisticsFields: ...
    def device(self) -> str: ...
    def timeout(self) -> float: ...
    def last_choice(self) -> tuple[str, str]: ...
    def split(
        self, color: object, key: object, options: ParsedOptions, /
    ) -> CommunicatorHandle: ...
    def shrink(
        self,
        exclude: list[int],
        options: ParsedOptions,
        require_majority: bool | None,
        check_retry: bool | None,
        /,
    ) -> CommunicatorHandle: ...
    def grow(
        self, nranks: object, unique_id: str | None, options: ParsedOptions, /
    ) -> CommunicatorHandle: ...
    def survivors(self) -> list[tuple[int, int, int]]: ...
    def lost_ranks(self) -> list[int]: ...
    def register_buffer(self, address: int, size: int, owner: object, /) -> object: ...
    def synchronize(self) -> None: ...
    def error(self) -> Error | None: ...
    def abort(self) -> None: ...
    def destroy(self) -> None: ...
    def all_reduce(
        self, send: object, recv: object, op: object, parts: object, stream: object, /
    ) -> None: ...
    def all_reduce_rms_norm(
        self,
        send: object,
        recv: object,
        weight: object,
        eps: object,
        residual: object,
        weight_offset: object,
        scale: object,
        row_scales: object,
        parts: object,
        stream: object,
        /,
    ) -> None: ...
    def reduce(
        self, send: object, recv: object, op: object, root: object, parts: object, stream: object, /
    ) -> None: ...
    def reduce_scatter(
        self,
        send: object,
        recv: object,
        op: object,
        counts: object,
        offsets: object,
        parts: object,
        stream: object,
        /,
    ) -> None: ...
    def all_gather(
        self, send: object, recv: object, counts: object, offsets: object, stream: object, /
    ) -> None: ...
    def gather(self, send: object, recv: object, root: object, stream: object, /) -> None: ...
    def scatter(self, send: object, recv: object, root: object, stream: object, /) -> None: ...
    def broadcast(self, send: object, recv: object, root: object, stream: object, /) -> None: ...
    def all_to_all(self, send: object, recv: object, stream: object, /) -> None: ...
    def all_to_all_uneven(
        self,
        send: object,
        recv: object,
        send_counts: object,
        recv_counts: object,
        send_offsets: object,
        recv_offsets: object,
        stream: object,
        /,
    ) -> None: ...
    def barrier(self, stream: object, /) -> None: ...
    def check_equal(self, buffer: object, stream: object, /) -> None: ...
    def send(self, data: object, peer: object, stream: object, /) -> None: ...
    def recv(self, data: object, peer: object, stream: object, /) -> None: ...

@final
class AccumulatorHandle:
    def __init__(
        self, rank: CommunicatorHandle, count: int, code: int, op: object, parts: object, /
    ) -> None: ...
    def add(self, part: object, stream: object, /) -> None: ...
    def missing(self) -> int: ...
    def bytes(self) -> int: ...
    def reset(self) -> None: ...
    def all_reduce(self, recv: object, stream: object, /) -> None: ...
    def reduce(self, recv: object, root: object, stream: object, /) -> None: ...
    def reduce_scatter(
        self, recv: object, counts: object, offsets: object, stream: object, /
    ) -> None: ...

@final
class RequestHandle:
    def done(self) -> bool: ...
    def wait(self, seconds: float | None, /) -> bool: ...

def group_start() -> None: ...
def group_end() -> None: ...
def group_end_async() -> RequestHandle: ...
def group_discard() -> None: ...
def group_depth() -> int: ...
def release_finished() -> int: ...
def release_some_finished() -> None: ...

@final
class ManagerHandle:
    def __init__(self, options: ParsedOptions, /) -> None: ...
    def submit(
        self,
        token: int,
        held: list[object],
        call: str,
        common: tuple[object, object, object, str | None, object, bool],
        send: object,
        recv: object,
        op: object,
        rank: object,
        gpu: int,
        stream: object,
        /,
    ) -> bool: ...
    def take(self) -> list[tuple[int, int, tuple[int, str, list[int]] | None]]: ...
    def signal_ready(self, key: object, /) -> None: ...
    def abort(self) -> None: ...
    def destroy(self) -> None: ...

@final
class Memory:
    @staticmethod
    def allocate(size: int, device: str, /) -> Memory: ...
    def address(self) -> int: ...
    def export_dlpack(
        self,
        address: int,
        count: int,
        layout: tuple[int, int],
        device: tuple[int, int],
        versioned: bool,
        /,
    ) -> object: ...

def copy(target: int, source: int, size: int, stream: int, /) -> None: ...
def read_dlpack(
    capsule: object, /
) -> tuple[int, tuple[int, ...], tuple[int, ...] | None, tuple[int, int, int], int | None]: ...

@type_check_only
class GpuInfo(TypedDict):
    name: str
    compute_capability: int
    multiprocessors: int
    memory_bytes: int
    under_mps: bool
    peers: list[int]

@type_check_only
class UcxInfo(TypedDict):
    version: str
    file: str

@type_check_only
class CallRecord(TypedDict):
    number: int
    description: str

@type_check_only
class RankFields(TypedDict):
    rank: int
    global_rank: int
    calls: int
    bytes: int
    waiting_seconds: float
    arrived_last: int
    late_seconds: float
    slowdown: float

@type_check_only
class LinkFields(TypedDict):
    from_host: int
    to_host: int
    bytes: int
    waiting_seconds: float
    is_slow: bool

@type_check_only
class StatisticsFields(TypedDict):
    rank: int
    ranks: list[RankFields]
    stragglers: list[int]
    links: list[LinkFields]

@type_check_only
class RankStatus(RankFields):
    host: int
    host_name: str
    own_pid: int
    pid: int | None
    device: str
    state: str
    waiting_in: CallRecord | None
    waited_seconds: float
    waiting_for: list[int]
    last_calls: list[CallRecord]

@type_check_only
class JobStatus(TypedDict):
    name: str
    group: str
    parent: str | None
    job: str
    is_used: bool
    error: str | None
    stragglers: list[int]
    links: list[LinkFields]
    ranks: list[RankStatus]

def version() -> str: ...
def instruction_sets() -> list[str]: ...
def built_with_cuda() -> bool: ...
def built_with_ucx() -> bool: ...
def ucx_info() -> UcxInfo: ...
def gpu_count() -> int: ...
def gpu_info(index: int, /) -> GpuInfo: ...
def default_device() -> str: ...
def parse_device(text: str, /) -> str: ...
def check_environment() -> list[str]: ...
def generate_id(local: bool, /) -> str: ...
def live_jobs() -> list[JobStatus]: ...
def statistics_of(capsule: object, /) -> StatisticsFields: ...
def find_slowdowns(size: int, ranks: object, seconds: object, times: object, /) -> list[float]: ...
