"""All that a step depends on, apart from its data."""

import contextlib
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

import allfold
from allfold.torch._elastic import arguments
from allfold.torch._elastic.buffers import is_expanded
from allfold.torch._elastic.checksums import checksums
from allfold.torch._elastic.transfer import Transfer, check_sendable


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


def _members(module: torch.nn.Module) -> tuple[object, ...]:
    """A buffer may be bound to another tensor, so only its name counts."""
    return *module._buffers, *map(id, module._parameters.values()), *module._modules.values()


@dataclass
class TrainingState:
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    others: Sequence[Stateful]
    step: int
    seed: int

    def __post_init__(self) -> None:
        self.parameters = list(self.model.parameters())
        self._device = self.parameters[0].device
        self._modules = {module: name for name, module in self.model.named_modules()}
        self._members = [_members(each) for each in self._modules]
        self._checked_groups = self._group_sizes()
        self._is_complete = True
        check_sendable(self._without_tensors_of_model())

    def check_structure(self) -> None:
        """Refuses what a replacement, which builds its model anew, could not be given."""
        for (module, name), members in zip(self._modules.items(), self._members, strict=True):
            if _members(module) != members:
                raise allfold.UsageError(
                    f"{name or 'the model'} has gained, lost or replaced a buffer, parameter or "
                    "module; if it is a cache, run a forward pass before making the trainer"
                )
        if (sizes := self._group_sizes()) != self._checked_groups:
            arguments.check_optimizer(self.optimizer, self.model)
            self._checked_groups = sizes

    @contextlib.contextmanager
    def unchanged(self, before: list[int]) -> Iterator[None]:
        """Refuses a block that changes the model, apart from the contents of its buffers.

        A write through `.data`, or to the extra state, shows only if `before` is not empty but
        holds `checksums_of_model`.
        """
        versions = self._versions()
        yield
        self.check_structure()
        after = self.checksums_of_model() if before else []
        for old, new in (versions, self._versions()), (before, after):
            if old != new:
                names = [f"the parameter {name}" for name, _ in self.model.named_parameters()]
                changes = zip([*names, "a module's extra state"], old, new, strict=False)
                raise allfold.UsageError(
                    f"loss_of changed {next(name for name, a, b in changes if a != b)}, so the "
                    "result would depend on which rank ran which micro-batch; keep such state in "
                    "a buffer, or change it in the body of the loop"
                )

    def share(
        self, comm: allfold.Communicator, root: int, lacks_state: bool, may_regroup: bool
    ) -> None:
        """Collective. The ranks that lack the state take that of `root`.

        Without `may_regroup`, an optimizer with other groups than the root's is left alone, since
        the program may be about to add them.
        """
        own = self._without_tensors_of_model() if comm.rank == root else None
        check_sendable(own)
        transfer = Transfer(comm, self._device, root, lacks_state)
        rest = transfer.tree(own)
        if lacks_state and rest["layout"] != self._layout():
            raise allfold.MismatchError("the job's model has changed its tensors' shapes or types")
        for tensor in self._tensors():
            transfer.tensor(tensor)
        comm.synchronize()
        if lacks_state:
            self._load(rest, may_regroup)

    def fingerprint(self) -> int:
        """Cheap, and equal on ranks whose programs have treated their models alike."""
        rates = [group.get("lr") for group in self.optimizer.param_groups]
        facts = (
            self.step,
            *(float(rate) for rate in rates if _is_number_on_host(rate)),
            *self._group_sizes(),
            *(each.requires_grad for each in self.parameters),
            *(each.training for each in self._modules),
        )
        return hash(facts)

    def checksums_of_model(self) -> list[int]:
        """One for each parameter, and a last one for the extra state."""
        extra = checksums(self._extra_state(), self._device)
        return [*checksums(self.parameters, self._device), hash(tuple(extra))]

    def checksums_of_all(self) -> list[int] | None:
        """None if `share` has left the optimizer alone."""
        if not self._is_complete:
            return None
        return checksums([self._tensors(), self._without_tensors_of_model()], self._device)

    def _versions(self) -> list[tuple[int, int]]:
        return [(each._version, each.data_ptr()) for each in self.parameters]

    def _tensors(self) -> list[torch.Tensor]:
        return [each for each in (*self.parameters, *self.model.buffers()) if not is_expanded(each)]

    def _layout(self) -> list[str]:
        return [f"{each.shape} {each.dtype}" for each in self._tensors()]

    def _group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self.optimizer.param_groups]

    def _groups(self) -> list[list[int]]:
        places = {each: index for index, each in enumerate(self.parameters)}
        return [[places[each] for each in group["params"]] for group in self.optimizer.param_groups]

    def _extra_state(self) -> dict[str, Any]:
        """What `get_extra_state` and hooks add to the model's `state_dict`."""
        known = {*map(id, self.parameters), *map(id, self.model.buffers())}
        entries = self.model.state_dict(keep_vars=True)
        return {name: value for name, value in entries.items() if id(value) not in known}

    def _without_tensors_of_model(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "seed": self.seed,
            "layout": self._layout(),
            "requires_grad": [each.requires_grad for each in self.parameters],
            "training": [each.training for each in self._modules],
            "model": self._extra_state(),
            "groups": self._groups(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler and stateful": [each.state_dict() for each in self.others],
        }

    def _load(self, state: dict[str, Any], may_regroup: bool) -> None:
        self.step, self.seed = state["step"], state["seed"]
        if state["model"]:
            entries = self.model.state_dict(keep_vars=True)
            entries.update(state["model"])
            self.model.load_state_dict(entries)
        for parameter, flag in zip(self.parameters, state["requires_grad"], strict=True):
            parameter.requires_grad_(flag)
        for module, flag in zip(self._modules, state["training"], strict=True):
            module.training = flag
        self._is_complete = may_regroup or state["groups"] == self._groups()
        if self._is_complete:
            self._load_optimizer(state["optimizer"], state["groups"])
        for other, saved in zip(self.others, state["scheduler and stateful"], strict=True):
            other.load_state_dict(saved)

    def _load_optimizer(self, saved: dict[str, Any], groups: list[list[int]]) -> None:
        if groups != self._groups():
            self.optimizer.param_groups.clear()
            for settings, places in zip(saved["param_groups"], groups, strict=True):
                parameters = [self.parameters[index] for index in places]
                self.optimizer.add_param_group(settings | {"params": parameters})
        self.optimizer.load_state_dict(saved)
        # That rounds each tensor to its parameter's type, although it may be kept in a wider one.
        optimized = [each for group in self.optimizer.param_groups for each in group["params"]]
        for index, entries in saved["state"].items():
            if isinstance(index, int):
                self.optimizer.state[optimized[index]].update(entries)


def _is_number_on_host(value: object) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, torch.Tensor) and value.is_cpu)
