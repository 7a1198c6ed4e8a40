"""The weights and gradients of a whole model, whose parts lie on several ranks."""

from collections.abc import Callable, Iterator

import torch
from torch import nn

from allfold.torch.tensor_parallel._linear import ParallelLinear


def full_state_dict(model: nn.Module) -> dict[str, torch.Tensor]:
    """The state of the uncut model, under its names, on the CPU. Every rank must call this."""
    cut = _cut_parameters(model)
    state = model.state_dict(keep_vars=True)
    # Tied weights stay tied.
    copies = {each: _copy_to_cpu(each) for each in set(state.values()) - cut}
    replicated = {name: copies[each] for name, each in state.items() if each not in cut}
    return _with_gathered(replicated, model, torch.Tensor.detach)


def full_gradients(model: nn.Module) -> dict[str, torch.Tensor]:
    """The gradients of the uncut model's parameters that have one. Every rank must call this."""
    cut = _cut_parameters(model)
    replicated = {
        name: _copy_to_cpu(each.grad)
        for name, each in model.named_parameters()
        if each not in cut and each.grad is not None
    }
    return _with_gathered(replicated, model, lambda parameter: parameter.grad)


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> torch.Tensor:
    """Like PyTorch's function, but over all ranks' parts. Returns the 2-norm before clipping."""
    if not max_norm >= 0:
        raise ValueError(f"allfold: max_norm is {max_norm}, but must not be negative")

    def square(parameter: nn.Parameter) -> torch.Tensor:
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        return torch.linalg.vector_norm(parameter.grad, dtype=dtype).square()

    cut = _cut_parameters(model)
    squares = [square(p) for p in model.parameters() if p not in cut and p.grad is not None]
    for _, layer, _, parameters in _cut_tensors(model):
        if all(each.grad is not None for each in parameters.values()):
            squares.append(layer.partition.sum([square(each) for each in parameters.values()]))
    norm = torch.stack(squares).sum().sqrt() if squares else torch.zeros(())
    nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, norm)
    return norm


def _copy_to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def _cut_tensors(model: nn.Module) -> Iterator[tuple[str, ParallelLinear, str, nn.ParameterDict]]:
    """Each weight and bias that is cut: its layer's path, the layer, its name, and its parts."""
    for path, layer in model.named_modules():
        if isinstance(layer, ParallelLinear):
            yield path, layer, "weight", layer.weights
            if biases := getattr(layer, "biases", None):
                yield path, layer, "bias", biases


def _cut_parameters(model: nn.Module) -> set[nn.Parameter]:
    return {each for *_, parameters in _cut_tensors(model) for each in parameters.values()}


def _with_gathered(
    wholes: dict[str, torch.Tensor],
    model: nn.Module,
    select: Callable[[nn.Parameter], torch.Tensor | None],
) -> dict[str, torch.Tensor]:
    for path, layer, kind, parameters in _cut_tensors(model):
        own = {int(part): select(parameter) for part, parameter in parameters.items()}
        if any(each is None for each in own.values()):
            continue
        pieces = zip(*_broadcast_parts(layer, own), strict=True)
        for name, piece in zip(layer.sizes, pieces, strict=True):
            # Layers that share a product were its siblings.
            place = [*path.split(".")[:-1], name] if name else [path]
            key = ".".join(filter(None, [*place, kind]))
            if key in wholes:
                raise ValueError(
                    f"allfold: two tensors are named {key!r}; rename a layer of {path}"
                )
            wholes[key] = torch.cat(piece, layer.cut_dim)
    return wholes


def _broadcast_parts(
    layer: ParallelLinear, own: dict[int, torch.Tensor]
) -> Iterator[tuple[torch.Tensor, ...]]:
    """Each part in turn, as its piece of each of the layers that share it."""
    partition, example = layer.partition, next(iter(own.values()))
    owners = [rank for rank, count in enumerate(partition.counts) for _ in range(count)]
    for part, owner in enumerate(owners):
        sizes = [each[part] for each in layer.sizes.values()]
        shape = list(example.shape)
        shape[layer.cut_dim] = sum(sizes)
        # A broadcast counts as a write, which autograd would hold against a parameter.
        tensor = own[part].clone() if part in own else example.new_empty(shape)
        partition.group.broadcast(tensor, owner).wait()
        yield tensor.cpu().split(sizes, layer.cut_dim)
