"""Linear layers with one parameter and one matrix product for each part."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import nn
from torch.nn.functional import linear

from allfold.torch._dealing import even_shares
from allfold.torch.tensor_parallel._layout import packed
from allfold.torch.tensor_parallel._partition import Group, Partition

#: Matrix products are fastest on multiples of this many features.
_FEATURE_MULTIPLE = 16


class ParallelLinear(nn.Module):
    """Keeps this rank's parts of one or more linear layers, under the parts' numbers."""

    #: The dimension of the weight that is cut.
    cut_dim: int

    def __init__(
        self,
        layers: Mapping[str, nn.Linear],
        parts: int | Sequence[int],
        group: Group,
        threads: int,
    ) -> None:
        super().__init__()
        check_layers(layers)
        count = len(parts) if isinstance(parts, Sequence) else parts
        self.partition = Partition(count, group, threads)
        features = {name: layer.weight.shape[self.cut_dim] for name, layer in layers.items()}
        #: For each of the layers, the number of features in each part.
        self.sizes = _sizes_of_parts(features, parts)
        self.weights = self._cut([layer.weight for layer in layers.values()])

    def _cut(self, wholes: Sequence[torch.Tensor]) -> nn.ParameterDict:
        pieces = [
            whole.detach().split(sizes, self.cut_dim)
            for whole, sizes in zip(wholes, self.sizes.values(), strict=True)
        ]
        parameters = nn.ParameterDict()
        for part in self.partition.own:
            joined = torch.cat([each[part] for each in pieces], self.cut_dim)
            parameters[str(part)] = nn.Parameter(packed(joined), wholes[0].requires_grad)
        return parameters

    def extra_repr(self) -> str:
        return f"parts={self.partition.parts}"


class ColumnParallelLinear(ParallelLinear):
    """Cuts a layer's output features into `parts`: a number, or each part's proportion.

    It takes an input that is the same on every rank, and returns a tensor for each of this rank's
    parts. Several layers, given by name, share one product: a part has its features of each in
    turn. On the CPU, PyTorch must use `threads` threads.
    """

    cut_dim = 0

    def __init__(
        self,
        layer: nn.Linear | Mapping[str, nn.Linear],
        parts: int | Sequence[int] = 8,
        group: Group = None,
        *,
        threads: int = 1,
    ) -> None:
        layers = layer if isinstance(layer, Mapping) else {"": layer}
        super().__init__(layers, parts, group, threads)
        biases = [each.bias for each in layers.values() if each.bias is not None]
        self.biases = self._cut(biases) if biases else nn.ParameterDict()

    def forward(self, input: torch.Tensor) -> list[torch.Tensor]:
        inputs = self.share(input)
        return self.partition.run(lambda index: self.multiply(index, inputs[index]), input.device)

    def share(self, input: torch.Tensor) -> Sequence[torch.Tensor]:
        self.partition.check(input.device)
        return self.partition.share(packed(input))

    def multiply(self, index: int, input: torch.Tensor) -> torch.Tensor:
        key = str(self.partition.own[index])
        return linear(input, self.weights[key], self.biases.get(key))


class RowParallelLinear(ParallelLinear):
    """Cuts a layer's input features into `parts`: a number, or each part's proportion.

    It takes a tensor for each of this rank's parts, as `ColumnParallelLinear` returns them, and
    gives every rank the whole output. On the CPU, PyTorch must use `threads` threads.
    """

    cut_dim = 1

    def __init__(
        self,
        layer: nn.Linear,
        parts: int | Sequence[int] = 8,
        group: Group = None,
        *,
        threads: int = 1,
    ) -> None:
        super().__init__({"": layer}, parts, group, threads)
        self.register_parameter("bias", layer.bias)

    def forward(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        count = len(self.partition.own)
        if isinstance(inputs, torch.Tensor) or len(inputs) != count:
            given = "one tensor" if isinstance(inputs, torch.Tensor) else f"a list of {len(inputs)}"
            raise ValueError(
                f"allfold: the input is {given}, but must be a list with a tensor for each of this"
                f" rank's {count} parts"
            )
        device = inputs[0].device
        self.partition.check(device)
        return self.sum(self.partition.run(lambda at: self.multiply(at, inputs[at]), device))

    def multiply(self, index: int, input: torch.Tensor) -> torch.Tensor:
        return linear(packed(input), self.weights[str(self.partition.own[index])])

    def sum(self, products: Sequence[torch.Tensor]) -> torch.Tensor:
        total = self.partition.sum(products)
        return total if self.bias is None else total + self.bias.to(total.dtype)


def check_layers(layers: Mapping[str, nn.Module]) -> None:
    """Refuses layers that cannot be cut, or cannot share a product."""
    if not layers:
        raise ValueError("allfold: there are no layers to cut")
    for name, layer in layers.items():
        if type(layer) is not nn.Linear or type(layer.weight) is not nn.Parameter:
            raise TypeError(
                f"allfold: {name or 'the layer'} is a {type(layer).__name__}, but only a plain"
                " torch.nn.Linear can be cut, without quantization, adapters or sharding"
            )
    kinds = {
        (
            layer.in_features,
            *((each.dtype, each.device, each.requires_grad) for each in layer.parameters()),
        )
        for layer in layers.values()
    }
    if len(kinds) > 1:
        raise ValueError(
            f"allfold: {', '.join(layers)} share one product, so they must agree in their input"
            " features, type, device and requires_grad, and in having a bias"
        )


def _sizes_of_parts(features: dict[str, int], parts: int | Sequence[int]) -> dict[str, list[int]]:
    units = math.gcd(*features.values())
    described = " and ".join(map(str, features.values()))
    if isinstance(parts, int):
        if units < parts:
            raise ValueError(f"allfold: {described} features cannot be cut into {parts} parts")
        if units % _FEATURE_MULTIPLE == 0 and units // _FEATURE_MULTIPLE >= parts:
            units //= _FEATURE_MULTIPLE
        parts = even_shares(units, parts)
    elif not all(isinstance(each, int) and each > 0 for each in parts) or units % sum(parts):
        raise ValueError(
            f"allfold: {described} features cannot be cut in the proportions {list(parts)}, which"
            " must be positive integers whose sum divides that"
        )
    total = sum(parts)
    return {name: [count // total * each for each in parts] for name, count in features.items()}
