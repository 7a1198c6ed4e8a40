"""Puts the parallel layers into a Hugging Face model."""

from typing import Any, TypeVar

import torch
from torch import nn

from allfold.torch.tensor_parallel._attention import ParallelAttention
from allfold.torch.tensor_parallel._linear import (
    ColumnParallelLinear,
    RowParallelLinear,
    check_layers,
)
from allfold.torch.tensor_parallel._partition import Group, Partition

Model = TypeVar("Model", bound=nn.Module)

_DECODER_LAYERS = ("LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer")


def parallelize(model: Model, parts: int = 8, group: Group = None, *, threads: int = 1) -> Model:
    """Cuts the attention and feed-forward blocks of a Llama, Qwen2 or Qwen3 model, in place.

    Every rank of `group` must pass the same weights, and later the same inputs. The results then
    depend on `parts`, and on the CPU on `threads`, but not on the number of ranks.
    """
    layers = [each for each in model.modules() if type(each).__name__ in _DECODER_LAYERS]
    if not layers:
        raise TypeError(
            f"allfold: {type(model).__name__} has no decoder layers of Llama, Qwen2 or Qwen3; use"
            " ColumnParallelLinear and RowParallelLinear for other models"
        )
    partition = Partition(parts, group, threads)
    for layer in layers:
        _check_layer(layer, parts)
    for layer in layers:
        layer.self_attn = ParallelAttention(layer.self_attn, parts, partition.group, threads)
        layer.mlp = ParallelFeedForward(layer.mlp, parts, partition.group, threads)
    if generation := getattr(model, "generation_config", None):
        # With a static cache, `generate` would compile the model.
        generation.disable_compile = True
    return model


def _check_layer(layer: Any, parts: int) -> None:
    """Comes before any change, so that a model that is refused stays whole."""
    attention, mlp = layer.self_attn, layer.mlp
    if isinstance(attention, ParallelAttention):
        raise ValueError("allfold: this model has been parallelized already")
    config = attention.config
    if parts > min(config.num_attention_heads, config.intermediate_size):
        raise ValueError(
            f"allfold: parts is {parts}, but the model has only {config.num_attention_heads}"
            f" attention heads and {config.intermediate_size} feed-forward features"
        )
    if list(mlp.act_fn.parameters()):
        raise ValueError(
            f"allfold: the activation {config.hidden_act!r} has parameters, whose gradients would"
            " depend on the number of ranks"
        )
    cuts_keys = config.num_key_value_heads >= parts
    for block, names in (
        (attention, ("q_proj", "k_proj", "v_proj") if cuts_keys else ("q_proj",)),
        (attention, ("o_proj",)),
        (mlp, ("gate_proj", "up_proj")),
        (mlp, ("down_proj",)),
    ):
        check_layers({name: getattr(block, name) for name in names})


class ParallelFeedForward(nn.Module):
    """The activation runs part by part too: the CPU rounds a tensor's last elements differently."""

    def __init__(self, mlp: Any, parts: int, group: Group, threads: int) -> None:
        super().__init__()
        layers = {"gate_proj": mlp.gate_proj, "up_proj": mlp.up_proj}
        self.gate_up_proj = ColumnParallelLinear(layers, parts, group, threads=threads)
        self.down_proj = RowParallelLinear(mlp.down_proj, parts, group, threads=threads)
        self.act_fn = mlp.act_fn

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        inputs = self.gate_up_proj.share(input)

        def compute(index: int) -> torch.Tensor:
            gate, up = self.gate_up_proj.multiply(index, inputs[index]).chunk(2, -1)
            return self.down_proj.multiply(index, self.act_fn(gate) * up)

        return self.down_proj.sum(self.down_proj.partition.run(compute, input.device))
