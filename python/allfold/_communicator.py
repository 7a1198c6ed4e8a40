"""Making, inspecting and ending communicators."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from allfold import _core
from allfold._children import destroy_when_child_exits
from allfold._collectives import Array, Collectives
from allfold._devices import Device, device_name, gpu_count, to_device
from allfold._errors import Error, InvalidArgumentError, UsageError
from allfold._limits import MOST_RANKS, one_for_each_rank, show
from allfold._nccl import CommShrinkFlag, NCCLConfig, Result, WindowFlag, result_of
from allfold._options import Options, to_library
from allfold._resources import CustomRedOp, RegisteredBufferHandle, RegisteredWindowHandle
from allfold._statistics import Statistics
from allfold._unique_id import UniqueId, get_unique_id, to_hex

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_Handle = TypeVar("_Handle", bound=RegisteredBufferHandle)


class Choice(NamedTuple):
    """How a collective ran."""

    algorithm: str
    protocol: str


class Survivor(NamedTuple):
    """How far a rank had got in the communicator that it shrank."""

    old_rank: int
    last_finished_call: int
    finished_collectives: int


class Communicator(Collectives):
    """One rank's end of a set of ranks that make the same collective calls in the same order.

    One thread at a time may make calls; `abort`, `error` and the properties suit any thread.
    Whatever makes a communicator takes these options:

    - `device`: "cpu", "cuda", "cuda:1" or an index. Default: the current GPU, else the CPU.
    - `timeout`: the seconds that set-up and each call wait for late ranks. Default: 600.
    - `algorithm`, `protocol`, `instruction_set`: force a path. None of them changes a result.
    - `relaxed`: gives up the order of a sum's additions, so that an NVSwitch may make them.
      Ranks may then get different bits.
    - `check_finite`: a reduction raises NonFiniteError if any rank's input has a NaN or infinity.
    - `name`: what errors, `allfold status` and traces call the communicator.
    """

    def __init__(self) -> None:
        """Holds no rank. See `init`, `init_all` and `allfold.init`."""
        self._handle = _core.CommunicatorHandle.none()
        self._ended = False
        self._registrations: list[RegisteredBufferHandle] = []
        self._open_registrations = 0

    @classmethod
    def _of(cls, handle: _core.CommunicatorHandle) -> Self:
        comm = cls()
        comm._handle = handle
        destroy_when_child_exits(comm)
        return comm

    @classmethod
    def init(
        cls,
        nranks: int,
        rank: int,
        unique_id: UniqueId | list[UniqueId],
        config: NCCLConfig | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """Joins as `rank` of `nranks` and waits for the others. In a group, the end waits."""
        return cls._of(
            _core.CommunicatorHandle.join(
                nranks, rank, to_hex(unique_id), to_library(options, config)
            )
        )

    @classmethod
    def init_all(
        cls, devices: int | Iterable[object] | None = None, **options: Unpack[Options]
    ) -> list[Self]:
        """Makes every rank in this process: rank i on `devices[i]`, which may repeat.

        A number n means the first n GPUs, and None means all of them. With the `device` option,
        or where there is no GPU, they mean n ranks, or one, on that device or on the CPU.
        """
        names = _place_ranks(devices, options.pop("device", None))
        ranks = _core.CommunicatorHandle.create_all(names, to_library(options)) if names else []
        return [cls._of(rank) for rank in ranks]

    @property
    def rank(self) -> int:
        return self._handle.rank()

    @property
    def nranks(self) -> int:
        return self._handle.size()

    @property
    def name(self) -> str:
        return self._handle.name()

    @property
    def device(self) -> Device:
        return Device(self._handle.device())

    @property
    def timeout(self) -> float:
        """The seconds that a call waits for late ranks."""
        return self._handle.timeout()

    @property
    def is_valid(self) -> bool:
        """False after `destroy` or `abort`, and for the result of `split` with no color."""
        return not self._ended and self._handle.is_held()

    @property
    def last_choice(self) -> Choice:
        """The algorithm and protocol of this rank's latest collective."""
        return Choice(*self._handle.last_choice())

    def host_of(self, rank: int) -> int:
        """Hosts are numbered from 0, in the order of their first ranks."""
        return self._handle.host_of(rank)

    def global_rank_of(self, rank: int) -> int:
        """That rank's number in the whole job: the launcher's, or in the first communicator."""
        return self._handle.global_rank_of(rank)

    def statistics(self) -> Statistics:
        """Each rank's calls and waits, and who has caused those. Local; it waits for no call."""
        return Statistics.of(self._handle.statistics())

    def split(
        self,
        color: int | None = None,
        key: int = 0,
        config: NCCLConfig | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """Ranks that pass the same `color` form a new communicator, ordered by `key`, then rank.

        Every rank calls it; one that passes None joins none. Options are inherited.
        """
        return self._of(self._handle.split(color, key, to_library(options, config)))

    def shrink(
        self,
        exclude_ranks: Iterable[int] | None = None,
        config: NCCLConfig | None = None,
        flag: CommShrinkFlag = CommShrinkFlag.DEFAULT,
        *,
        require_majority: bool | None = None,
        check_retry: bool | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """A new communicator of the ranks that are left, in their old order.

        It drops the ranks that have ended or are cut off, and `exclude_ranks`, the same on every
        caller. With no list, it drops the ranks that timed out. Every other rank calls it. It works
        after a failure, whatever `flag` is.

        At most one group of ranks carries on, unless `require_majority` is False. If the survivors
        had got unequally far, a first call that repeats the failed step raises MismatchError,
        unless `check_retry` is False.
        """
        if exclude_ranks is not None and not isinstance(exclude_ranks, Iterable):
            raise InvalidArgumentError(
                f"exclude_ranks is {show(exclude_ranks)}, not a list of ranks"
            )
        exclude = [] if exclude_ranks is None else one_for_each_rank("exclude_ranks", exclude_ranks)
        for name, value in ("require_majority", require_majority), ("check_retry", check_retry):
            if not isinstance(value, (bool, type(None))):
                raise InvalidArgumentError(f"{name} is {show(value)}, not True or False")
        rank = self._handle.shrink(
            exclude, to_library(options, config), require_majority, check_retry
        )
        return self._of(rank)

    @property
    def survivors(self) -> list[Survivor]:
        """For a communicator that `shrink` made, one for each rank; otherwise empty."""
        return [Survivor(*each) for each in self._handle.survivors()]

    def get_unique_id(self) -> UniqueId:
        """A new id for `grow`. One old rank makes it, and hands it to the new ranks."""
        if not self.is_valid:
            raise UsageError("get_unique_id: this communicator holds no rank")
        return get_unique_id()

    def grow(
        self,
        nranks: int,
        unique_id: UniqueId | None = None,
        rank: int | None = None,
        config: NCCLConfig | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """A new communicator of `nranks` ranks, in which those of this one keep their numbers.

        Every old rank calls it at the same place among its calls, and inherits the options. At
        least one passes `unique_id`. A new rank calls `Communicator().grow(nranks, unique_id,
        rank)`. The old communicator stays usable, even if a new rank is late or dies.
        """
        if rank is not None:
            if self._handle.is_held():
                raise InvalidArgumentError(
                    f"grow: rank is {show(rank)}, but an old rank keeps its number and passes none"
                )
            if unique_id is None:
                raise InvalidArgumentError("grow: a new rank must pass unique_id")
            return self.init(nranks, rank, unique_id, config, **options)
        if not self._handle.is_held():
            raise UsageError("grow: this communicator holds no rank; a new rank passes rank")
        text = None if unique_id is None else to_hex(unique_id)
        return self._of(self._handle.grow(nranks, text, to_library(options, config)))

    def lost_ranks(self) -> list[int]:
        """The ranks that are known to have ended, failed or been cut off. It never waits."""
        return self._handle.lost_ranks()

    def create_pre_mul_sum(self, scalar: Any, datatype: object = None) -> CustomRedOp:
        """An operator that multiplies this rank's input by `scalar`, then sums.

        A number serves any type; with `datatype`, it is rounded to that type and serves no other.
        A one-element tensor on the communicator's device is read each time a collective runs.
        """
        return CustomRedOp(scalar, datatype, self.device.device_id)

    def register_buffer(self, buffer: Array) -> RegisteredBufferHandle:
        """Says that `buffer` will be used often, so peers may read it in place. Optional, local."""
        return self._register(RegisteredBufferHandle, buffer)

    def register_window(
        self, buffer: Array, flags: WindowFlag | None = None
    ) -> RegisteredWindowHandle:
        """The same as `register_buffer`."""
        return self._register(RegisteredWindowHandle, buffer)

    def _register(self, kind: type[_Handle], buffer: Array) -> _Handle:
        handle = kind(self._handle, self.device.device_id, buffer)
        # Seldom enough that the cost for each stays constant.
        if len(self._registrations) > 2 * self._open_registrations:
            self._registrations = [old for old in self._registrations if old.is_valid]
            self._open_registrations = len(self._registrations)
        self._registrations.append(handle)
        return handle

    def synchronize(self) -> None:
        """Waits for every call so far, non-blocking and GPU ones too. Raises if one failed."""
        try:
            self._handle.synchronize()
        finally:
            _core.release_finished()

    def error(self) -> Error | None:
        """The first failure, which every later call raises too. Never waits."""
        return self._handle.error()

    def get_async_error(self) -> Result:
        """`error()` as one of NCCL's result codes: 0 if there is none."""
        return result_of(self.error())

    def get_last_error(self) -> str:
        """The message of `error()`; empty if there is none."""
        return str(self.error() or "")

    def finalize(self) -> None:
        """`synchronize`, unless the communicator has ended."""
        if self.is_valid:
            self.synchronize()

    def abort(self) -> None:
        """Fails the communicator on every rank, from any thread. Blocked calls raise."""
        self._handle.abort()
        self._ended = True

    def destroy(self) -> None:
        """Finishes pending calls and frees everything, as dropping it does. Needs no peer."""
        self._handle.destroy()
        self._ended = True
        while self._registrations:
            self._registrations.pop().close()
        _core.release_finished()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    def __reduce__(self) -> str:
        raise UsageError("a communicator cannot be pickled or copied: pass a UniqueId instead")

    def __repr__(self) -> str:
        try:
            return f"<allfold.Communicator: rank {self.rank} of {self.nranks} on {self.device}>"
        except UsageError:
            return "<allfold.Communicator: no rank>"


def _place_ranks(devices: Any, device: object) -> list[str]:
    if isinstance(devices, Iterable) and not isinstance(devices, str):
        if device is not None:
            raise InvalidArgumentError(f"device is {device!r}, but devices already lists them")
        return [to_device(each) for each in one_for_each_rank("devices", devices)]
    if devices is not None and (
        not hasattr(devices, "__index__") or not 0 <= devices <= MOST_RANKS
    ):
        raise InvalidArgumentError(
            f"devices is {show(devices)}, not a count up to {MOST_RANKS} or a list of devices"
        )
    shared = to_device(device)
    if device is None and shared != "cpu":
        return [device_name(index) for index in range(gpu_count() if devices is None else devices)]
    return [shared] * (1 if devices is None else devices)


def init(**options: Unpack[Options]) -> Communicator:
    """Joins the job that `allfold run`, `torchrun`, `mpirun` or `srun` started.

    With no launcher, it makes a communicator of one rank. The default GPU is the local rank modulo
    the number of GPUs. The options are those of `Communicator`.
    """
    if os.environ.get("ALLFOLD_JOIN", "").strip():
        raise UsageError(
            "ALLFOLD_JOIN is set, so this process replaces a rank of a job that has begun; "
            "it joins through allfold.torch.ElasticTrainer, and cannot call init()"
        )
    return Communicator._of(_core.CommunicatorHandle.join_launch(to_library(options)))
