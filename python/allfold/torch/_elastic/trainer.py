"""The training loop, and its recovery.

A step reduces the gradients, passes a barrier, and only then updates the model. So if any rank has
made the update, every other one holds the gradients for it. After a failure the survivors finish
the step if all of them hold its gradients, and otherwise redo it. No weights need to travel.

A replacement is given the state in its constructor. Its program may then repeat what the job has
long done, such as the ends of past epochs. So the job waits for the replacement's first step, and
gives it the state again if that has changed.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

import allfold
from allfold.torch._dealing import MOST_PARTS, even_shares
from allfold.torch._elastic import arguments, determinism
from allfold.torch._elastic.admission import is_replacement
from allfold.torch._elastic.buffers import Buffers
from allfold.torch._elastic.description import describe
from allfold.torch._elastic.gradients import Gradients
from allfold.torch._elastic.membership import RANK_LOST, Membership
from allfold.torch._elastic.state import Stateful, TrainingState

if TYPE_CHECKING:
    from typing_extensions import Self

LossFunction = Callable[[int, int], torch.Tensor]

_STEPS_BETWEEN_CHECKSUMS = 100
_NO_STATE = -1


class _ReducedStep(NamedTuple):
    """A step that lacks only its update."""

    gradients: Gradients
    #: For each trained parameter, whether any micro-batch gave it a gradient.
    used: list[bool]
    loss: float
    #: The lowest rank at which a replacement waits.
    inviter: int | None


def _has_failed(comm: allfold.Communicator) -> bool:
    return comm.error() is not None or bool(comm.lost_ranks())


class ElasticTrainer:
    """Data-parallel training with the same bits on any number of ranks, whichever of them die.

        with ElasticTrainer(model, optimizer, micro_batches=8) as trainer:
            for step, loss in trainer.run(loss_of, steps=1000):
                ...

    It joins the launcher's job and takes rank 0's state, `step` and `seed`. With ALLFOLD_JOIN set,
    it joins a running job and takes that job's. docs/elastic.md is the manual.

    Args:
        micro_batches: How many a step has, on all ranks together.
        scheduler: Its `step()` follows the optimizer's.
        max_grad_norm: Clips the averaged gradients to this norm.
        stateful: Other objects whose `state_dict()` a replacement needs.
        step: The first step's number, for resuming from a checkpoint.
        seed: With the step and the micro-batch, it seeds the global random generators.
        threads: PyTorch's CPU threads until `close`. The bits depend on it.
        deterministic: Uses only PyTorch's deterministic algorithms until `close`.
        timeout: The seconds after which a late rank is dropped.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        micro_batches: int,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
        max_grad_norm: float | None = None,
        stateful: Iterable[Stateful] = (),
        step: int = 0,
        seed: int = 0,
        threads: int = 1,
        deterministic: bool = True,
        timeout: float | None = None,
    ) -> None:
        others = [*stateful] if scheduler is None else [scheduler, *stateful]
        self._device = arguments.device_of(model)
        arguments.check_optimizer(optimizer, model)
        arguments.check_scheduler(scheduler)
        arguments.check_stateful(others)
        arguments.check_max_grad_norm(max_grad_norm)
        self._micro_batches = arguments.whole_number("micro_batches", micro_batches, 1, MOST_PARTS)
        threads = arguments.whole_number("threads", threads, 1, 4096)
        step = arguments.whole_number("step", step, 0)
        seed = arguments.whole_number("seed", seed, 0, 2**64 - 1)
        self._state = TrainingState(model, optimizer, others, step, seed)
        self._scheduler = scheduler
        self._max_grad_norm = max_grad_norm
        self._buffers = Buffers(model, self._device)
        self._gradients: Gradients | None = None
        self._reduced: _ReducedStep | None = None
        self._inviter: int | None = None
        self._has_state = self._is_open = False
        #: From a replacement's constructor to its first step, and the checksums of what it got.
        self._is_arriving = is_replacement()
        self._received: list[int] | None = None
        #: The step at which this rank joined, which is -1 for the job's first ranks.
        self._first_step = -1

        settings = {
            "micro_batches": self._micro_batches,
            "max_grad_norm": max_grad_norm and float(max_grad_norm),
            "threads": threads,
            "deterministic": bool(deterministic),
            "optimizer": type(optimizer).__name__,
            "scheduler and stateful": [type(each).__name__ for each in others],
        }
        self._members = Membership(self._device, describe(model, self._device, settings), timeout)
        with contextlib.ExitStack() as resources:
            resources.enter_context(determinism.fixed_threads(threads))
            if deterministic:
                resources.enter_context(determinism.deterministic_algorithms())
            resources.callback(self._members.close)
            self._join()
            self._resources = resources.pop_all()
        self._is_open = True

    @property
    def step(self) -> int:
        """The number of the next step, which is how many are finished."""
        return self._state.step

    @property
    def rank(self) -> int:
        """It changes when a lower rank is lost."""
        return self._members.comm.rank

    @property
    def nranks(self) -> int:
        return self._members.comm.nranks

    def run(self, loss_of: LossFunction, steps: int) -> Iterator[tuple[int, float]]:
        """Trains until `steps` are finished, and yields each one's number and mean loss.

        `loss_of(step, micro_batch)` returns that micro-batch's loss. It may run on any rank, and
        more than once, so it must choose its data by its arguments or the global generators.
        If anything raises, the trainer closes, and the other ranks carry on without this one.
        """
        steps = arguments.whole_number("steps", steps, 0)
        if not callable(loss_of):
            raise allfold.InvalidArgumentError(
                f"loss_of is of type {type(loss_of).__name__}, not a function"
            )
        return self._run(loss_of, steps)

    def close(self) -> None:
        """Leaves the job, and restores PyTorch's settings. The other ranks may carry on."""
        self._is_open = False
        self._gradients = self._reduced = None
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, loss_of: LossFunction, steps: int) -> Iterator[tuple[int, float]]:
        while self.step < steps:
            if not self._is_open:
                raise allfold.UsageError("run: the trainer is closed")
            try:
                loss = self._update(self._agree_on_step(loss_of, self.step == steps - 1))
            except BaseException:
                self.close()
                raise
            yield self.step - 1, loss

    def _join(self) -> None:
        if not self._is_arriving:
            self._members.start_job()
            self._has_state = self.rank == 0
            self._resynchronize()
            return
        while not self._has_state:
            self._members.join_job()
            # The old ranks may drop the new communicator, if one of them dies meanwhile.
            with contextlib.suppress(allfold.PeerLostError):
                self._resynchronize()
        self._received, self._first_step = self._state.checksums_of_all(), self.step
        self._members.listen()

    def _agree_on_step(self, loss_of: LossFunction, is_last: bool) -> _ReducedStep:
        """Returns once every rank that is left holds the step's gradients."""
        if self._is_arriving:
            self._is_arriving = False
            self._state.check_structure()
            self._has_state = bool(self._received) and (
                self._received == self._state.checksums_of_all()
            )
            self._resynchronize()
        if self._inviter is not None:
            self._members.admit(self._inviter)
            self._inviter = None
            self._resynchronize()
        # Ranks that train different parameters make different calls. `_compare` then names them.
        mendable: tuple[type[allfold.Error], ...] = (*RANK_LOST, allfold.MismatchError)
        while True:
            comm = self._members.comm
            try:
                self._reduced = self._reduce(comm, loss_of, is_last)
                comm.barrier()
                comm.synchronize()
            except mendable as error:
                if isinstance(error, allfold.MismatchError):
                    if not isinstance(comm.error(), allfold.MismatchError):
                        raise
                    mendable = RANK_LOST
                elif not _has_failed(comm):
                    raise  # It comes from `loss_of`, and concerns another communicator.
                self._members.shrink(error)
                self._resynchronize()
                if self._reduced is not None:
                    return self._reduced
            else:
                self._inviter = self._reduced.inviter
                return self._reduced

    def _resynchronize(self) -> None:
        """Collective. Gives every rank the state, and drops gradients that some rank lacks.

        A replacement that is arriving returns once it has the state, and the others wait for its
        next call.
        """
        failure = ""
        while not (self._is_arriving and self._has_state):
            own = self.step + (self._reduced is not None) if self._has_state else _NO_STATE
            try:
                reached = self._members.gather(own)
                holders = [rank for rank, step in enumerate(reached) if step != _NO_STATE]
                if not holders:
                    break
                if min(reached[rank] for rank in holders) == self.step:
                    self._reduced = None
                if len(holders) == len(reached):
                    return
                if not (refusal := self._members.first_message(failure)):
                    failure = self._share(holders[0])
                elif not self._has_state:
                    raise allfold.UsageError(refusal)
            except RANK_LOST as error:
                self._members.shrink(error)
        if not self._has_state:
            raise allfold.PeerLostError(
                "rank 0 was lost before it had given another rank its state"
            )

    def _share(self, root: int) -> str:
        """Collective. A rank that has the state outlives its own failure, and returns the cause."""
        comm = self._members.comm
        try:
            self._state.share(comm, root, not self._has_state, not self._is_arriving)
        except Exception as error:
            if not self._has_state or (isinstance(error, RANK_LOST) and _has_failed(comm)):
                raise
            failure = f"the job could not pass on its state: {type(error).__name__}: {error}"
            warnings.warn(failure, stacklevel=1)
            comm.abort()
            return failure
        self._has_state = True
        return ""

    def _compare(self, comm: allfold.Communicator, facts: int, checksums: list[int]) -> None:
        """Collective. Raises if the ranks differ.

        Replacements that differ leave alone, unless other weights have already entered a step.
        """
        rows = self._members.gather_rows([facts, hash(tuple(checksums)), self._first_step])
        others = [rank for rank, row in enumerate(rows) if row[:2] != rows[0][:2]]
        if not others:
            return
        _, first_weights, first_joined = rows[0]
        can_leave = all(
            joined > first_joined and (weights == first_weights or joined == self.step)
            for _, weights, joined in (rows[rank] for rank in others)
        )
        if can_leave and comm.rank not in others:
            comm.barrier()  # It fails when they leave.
            comm.synchronize()
        rank = comm.rank if can_leave else others[0]
        raise allfold.MismatchError(
            f"step {self.step}: rank 0 and rank {rank} differ in their weights, extra state, "
            "learning rates, parameter groups, requires_grad, train() mode or last step; the loop "
            "must do the same on all ranks",
            (0, rank),
        )

    def _reduce(
        self, comm: allfold.Communicator, loss_of: LossFunction, is_last: bool
    ) -> _ReducedStep:
        parts = even_shares(self._micro_batches, comm.nranks)
        first = sum(parts[: comm.rank])
        is_new = self._gradients is None or self._gradients.comm is not comm
        is_checked = is_new or is_last or self.step % _STEPS_BETWEEN_CHECKSUMS == 0
        checksums = self._state.checksums_of_model() if is_checked else []
        facts = hash((self._state.fingerprint(), is_last))
        if is_new:
            self._compare(comm, facts, checksums)
        fingerprint = hash((facts, *checksums)) % 2**52  # A float64 can hold it.
        gradients = self._gradients_for(comm, parts)
        with self._state.unchanged(checksums):
            losses = self._accumulate(gradients, loss_of, range(first, first + parts[comm.rank]))

        # One rank writes each loss, fingerprint and request, so their sums are exact.
        sizes = [self._micro_batches, len(gradients.used), comm.nranks, comm.nranks]
        fingerprints, requests = [0] * comm.nranks, [0] * comm.nranks
        fingerprints[comm.rank], requests[comm.rank] = fingerprint, self._members.has_replacement()
        own = [*[0] * self._micro_batches, *gradients.used, *fingerprints, *requests]
        report = torch.tensor(own, dtype=torch.float64, device="cpu")
        report = report.to(self._device, non_blocking=True)
        if losses:
            report[first : first + len(losses)] = torch.stack(losses)
        with allfold.group():
            gradients.reduce()
            self._buffers.broadcast(comm)
            comm.allreduce(report, report, allfold.SUM)
        comm.synchronize()

        values = iter(report.tolist())
        all_losses, users, fingerprints, requests = (
            list(itertools.islice(values, size)) for size in sizes
        )
        if len(set(fingerprints)) > 1:
            self._compare(comm, facts, checksums or self._state.checksums_of_model())
        inviter = requests.index(1) if any(requests) else None
        loss = sum(all_losses) / self._micro_batches
        return _ReducedStep(gradients, [count > 0 for count in users], loss, inviter)

    def _gradients_for(self, comm: allfold.Communicator, parts: list[int]) -> Gradients:
        trained = [each for each in self._state.parameters if each.requires_grad]
        old = self._gradients
        if old and old.comm is comm and [*map(id, old.parameters)] == [*map(id, trained)]:
            return old
        # The old buffers go first. A parameter that is now frozen must not keep its gradient.
        self._gradients = old = None
        self._state.model.zero_grad()
        self._gradients = Gradients(comm, trained, parts)
        return self._gradients

    def _accumulate(
        self, gradients: Gradients, loss_of: LossFunction, micro_batches: range
    ) -> list[torch.Tensor]:
        """Runs this rank's micro-batches, and returns their losses."""
        gradients.begin()
        self._buffers.begin()
        losses = []
        with gradients.interruptible(self._give_up_step_if_lost):
            for micro_batch in micro_batches:
                self._give_up_step_if_lost()
                self._seed(micro_batch)
                try:
                    losses.append(self._differentiate(loss_of, micro_batch))
                finally:
                    self._buffers.restore(micro_batch)
                gradients.add()
        return losses

    def _give_up_step_if_lost(self) -> None:
        """The step would fail anyway, but only after all its micro-batches."""
        if lost := self._members.comm.lost_ranks():
            raise allfold.PeerLostError(f"rank {lost[0]} was lost in step {self.step}", lost)

    def _differentiate(self, loss_of: LossFunction, micro_batch: int) -> torch.Tensor:
        with torch.enable_grad():
            loss = loss_of(self.step, micro_batch)
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                found = tuple(loss.shape) if isinstance(loss, torch.Tensor) else type(loss)
                raise allfold.UsageError(f"loss_of must return a scalar tensor, not {found}")
            if loss.requires_grad:
                loss.backward()
        return loss.detach().reshape(()).to(self._device, torch.float64, copy=True)

    def _update(self, reduced: _ReducedStep) -> float:
        self._seed(self._micro_batches)
        self._buffers.advance()
        reduced.gradients.assign(reduced.used)
        if self._max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(reduced.gradients.parameters, self._max_grad_norm)
        self._state.optimizer.step()
        if self._scheduler is not None:
            self._scheduler.step()
        self._state.step += 1
        self._reduced = None
        return reduced.loss

    def _seed(self, place: int) -> None:
        """The update's place follows those of the micro-batches."""
        position = self.step * (self._micro_batches + 1) + place
        determinism.seed_generators(self._state.seed, position, self._device)
