"""Names that programs written for nccl4py pass or compare with. None of them changes a call."""

import dataclasses
import enum

from allfold import _errors


class Result(enum.IntEnum):
    """NCCL's result codes, as `Communicator.get_async_error` returns them."""

    Success = 0
    UnhandledCudaError = 1
    SystemError = 2
    InternalError = 3
    InvalidArgument = 4
    InvalidUsage = 5
    RemoteError = 6
    InProgress = 7


def result_of(error: _errors.Error | None) -> Result:
    if error is None:
        return Result.Success
    results: dict[type, Result] = {
        _errors.CudaError: Result.UnhandledCudaError,
        _errors.ResourceError: Result.SystemError,
        _errors.InvalidArgumentError: Result.InvalidArgument,
        _errors.UsageError: Result.InvalidUsage,
        _errors.MismatchError: Result.InvalidUsage,
        _errors.NonFiniteError: Result.InvalidUsage,
    }
    return results.get(type(error), Result.RemoteError)


class CTAPolicy(enum.IntFlag):
    DEFAULT = Default = 0
    EFFICIENCY = Efficiency = 1
    ZERO = Zero = 2


class CommShrinkFlag(enum.IntEnum):
    DEFAULT = Default = 0
    ABORT = Abort = 1


class WindowFlag(enum.IntFlag):
    DEFAULT = Default = 0
    COLL_SYMMETRIC = CollSymmetric = 1
    STRICT_ORDERING = StrictOrdering = 2


@dataclasses.dataclass(kw_only=True)
class NCCLConfig:
    """`comm_name`, and NCCL's tuning hints, which are ignored. Allfold's options are keywords."""

    blocking: bool | None = None
    cga_cluster_size: int | None = None
    collnet_enable: bool | None = None
    comm_name: str | None = None
    cta_policy: CTAPolicy | None = None
    graph_stream_ordering: int | None = None
    graph_usage_mode: int | None = None
    launch_order_implicit: bool | None = None
    max_ctas: int | None = None
    max_p2p_peers: int | None = None
    min_ctas: int | None = None
    n_channels_per_net_peer: int | None = None
    net_name: str | None = None
    num_rma_ctx: int | None = None
    nvlink_centric_sched: bool | None = None
    nvls_ctas: int | None = None
    shrink_share: bool | None = None
    split_share: bool | None = None
    traffic_class: int | None = None
