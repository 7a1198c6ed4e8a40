"""All that a step depends on, apart from its data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

import allfold
from allfold.torch._elastic.buffers import is_expanded
from allfold.torch._elastic.transfer import Transfer

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass
class TrainingState:
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    others: Sequence[Stateful]
    step: int
    seed: int

    def __post_init__(self) -> None:
        self.parameters = list(self.model.parameters())
        self._modules = list(self.model.modules())

    def share(self, comm: allfold.Communicator, root: int, lacks_state: bool) -> None:
        """Collective. The ranks that lack the state take that of `root`."""
        transfer = Transfer(comm, self.parameters[0].device, root, lacks_state)
        for tensor in (*self.parameters, *self.model.buffers()):
            if not is_expanded(tensor):
                transfer.tensor(tensor)
        rest = transfer.tree(self._without_tensors_of_model() if comm.rank == root else None)
        comm.synchronize()
        if lacks_state:
            self._load(rest)

    def fingerprint(self, with_weights: bool) -> int:
        """Equal on ranks whose programs have treated their models alike. A float64 can hold it."""
        rates = [group.get("lr") for group in self.optimizer.param_groups]
        facts = (
            self.step,
            *(rate for rate in rates if isinstance(rate, float)),
            *(each.requires_grad for each in self.parameters),
            *(each.training for each in self._modules),
            *(self._checksums() if with_weights else ()),
        )
        return hash(facts) % 2**52

    def _checksums(self) -> list[int]:
        bits = [each.detach().view(_INTEGERS[each.element_size()]) for each in self.parameters]
        sums: list[int] = torch.stack([each.sum(dtype=each.dtype).long() for each in bits]).tolist()
        return sums

    def _without_tensors_of_model(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "seed": self.seed,
            "requires_grad": [each.requires_grad for each in self.parameters],
            "training": [each.training for each in self._modules],
            "optimizer": self.optimizer.state_dict(),
            "others": [each.state_dict() for each in self.others],
        }

    def _load(self, state: dict[str, Any]) -> None:
        self.step, self.seed = state["step"], state["seed"]
        for parameter, flag in zip(self.parameters, state["requires_grad"], strict=True):
            parameter.requires_grad_(flag)
        for module, flag in zip(self._modules, state["training"], strict=True):
            module.training = flag
        self.optimizer.load_state_dict(state["optimizer"])
        # That rounds each tensor to its parameter's type, although it may be kept in a wider one.
        optimized = [each for group in self.optimizer.param_groups for each in group["params"]]
        for index, entries in state["optimizer"]["state"].items():
            if isinstance(index, int):
                self.optimizer.state[optimized[index]].update(entries)
        for other, saved in zip(self.others, state["others"], strict=True):
            other.load_state_dict(saved)
