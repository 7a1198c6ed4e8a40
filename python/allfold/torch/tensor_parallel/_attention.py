"""The attention of Llama, Qwen2 and Qwen3, computed part by part."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable

from allfold.torch._dealing import even_shares
from allfold.torch.tensor_parallel._layout import concatenate, packed
from allfold.torch.tensor_parallel._linear import ColumnParallelLinear, RowParallelLinear
from allfold.torch.tensor_parallel._partition import Group


def heads_of_parts(heads: int, key_heads: int, parts: int) -> list[int]:
    """Each part's number of query heads: whole groups of them, or a share of one group."""
    group = heads // key_heads
    if key_heads >= parts:
        return [count * group for count in even_shares(key_heads, parts)]
    return [count for share in even_shares(parts, key_heads) for count in even_shares(group, share)]


class ParallelAttention(nn.Module):
    """Stands in for Hugging Face's module.

    With fewer key and value heads than parts, every rank computes and caches all of them.
    """

    def __init__(self, attention: Any, parts: int, group: Group, threads: int) -> None:
        super().__init__()
        self.config, self.layer_idx = attention.config, attention.layer_idx
        self.head_dim, self.scaling = attention.head_dim, attention.scaling
        self.attention_dropout = attention.attention_dropout
        self.training = attention.training
        self.group_size = attention.num_key_value_groups
        key_heads = self.config.num_key_value_heads
        self.heads = heads_of_parts(self.config.num_attention_heads, key_heads, parts)
        self.cuts_keys = key_heads >= parts
        if self.cuts_keys:
            layers = {name: getattr(attention, name) for name in ("q_proj", "k_proj", "v_proj")}
            proportions = [count // self.group_size for count in self.heads]
            self.qkv_proj = ColumnParallelLinear(layers, proportions, group, threads=threads)
        else:
            self.q_proj = ColumnParallelLinear(attention.q_proj, self.heads, group, threads=threads)
            self.k_proj, self.v_proj = attention.k_proj, attention.v_proj
        self.o_proj = RowParallelLinear(attention.o_proj, self.heads, group, threads=threads)
        self.q_norm = getattr(attention, "q_norm", None)
        self.k_norm = getattr(attention, "k_norm", None)
        self.partition = self.o_proj.partition
        self.own_heads = [self.heads[part] for part in self.partition.own]

    def forward(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        attention_mask: torch.Tensor | None = None,
        **keywords: Any,
    ) -> tuple[torch.Tensor, None]:
        from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

        self._check()
        query, key, value = (each.transpose(1, 2) for each in self._project(hidden_states))
        # Each step of the rotation is one rounded operation on an element, so parts can share it.
        query, key = apply_rotary_pos_emb(query, key, *position_embeddings)
        if (cache := _cache_among(keywords)) is not None:
            key, value = self._update_cache(cache, key, value)
        queries = query.split(self.own_heads, 1)
        keys, values = self._by_part(key), self._by_part(value)
        attend = functools.partial(
            _attend, mask=attention_mask, scaling=self.scaling, is_causal=keywords.get("is_causal")
        )

        def compute(index: int) -> torch.Tensor:
            own = packed(queries[index]), keys(index), values(index)
            mixed = _RepeatableOnGpu.apply(attend, *own) if query.is_cuda else attend(*own)
            return self.o_proj.multiply(index, mixed.flatten(2))

        return self.o_proj.sum(self.partition.run(compute, query.device)), None

    def _project(self, input: torch.Tensor) -> list[torch.Tensor]:
        """This rank's queries, keys and values, as (batch, position, head, feature)."""
        columns = self.qkv_proj if self.cuts_keys else self.q_proj
        inputs = columns.share(input)
        normalize_query = self._norm_of_parts(self.q_norm)
        normalize_key = self._norm_of_parts(self.k_norm if self.cuts_keys else None)

        def compute(index: int) -> tuple[torch.Tensor, ...]:
            heads = self._by_head(columns.multiply(index, inputs[index]))
            if not self.cuts_keys:
                return (normalize_query(index, heads),)
            count = self.own_heads[index]
            query, key, value = heads.split([count, *[count // self.group_size] * 2], 2)
            return normalize_query(index, query), normalize_key(index, key), value

        results = self.partition.run(compute, input.device)
        projected = [concatenate(each, 2) for each in zip(*results, strict=True)]
        if not self.cuts_keys:
            key, value = self._by_head(self.k_proj(input)), self._by_head(self.v_proj(input))
            projected += [key if self.k_norm is None else self.k_norm(key), value]
        return projected

    def _by_head(self, features: torch.Tensor) -> torch.Tensor:
        return features.unflatten(-1, (-1, self.head_dim))

    def _norm_of_parts(self, norm: Any) -> Callable[[int, torch.Tensor], torch.Tensor]:
        """All heads use one weight, so its gradient is a sum over the parts."""
        if norm is None:
            return lambda _, heads: heads
        weights = self.partition.share(norm.weight)
        return lambda index, heads: (
            weights[index] * torch.rms_norm(heads, [self.head_dim], eps=norm.variance_epsilon)
        )

    def _by_part(self, keys: torch.Tensor) -> Callable[[int], torch.Tensor]:
        """Gives a part its keys, or values, in a layout that is the same on any rank."""
        if self.cuts_keys:
            own = keys.split([count // self.group_size for count in self.own_heads], 1)
            return lambda index: _packed_by_head(own[index])
        shared = self.partition.share(keys)
        heads = [sum(self.heads[:part]) // self.group_size for part in self.partition.own]
        return lambda index: shared[index].narrow(1, heads[index], 1)

    def _update_cache(self, cache: Any, key: torch.Tensor, value: torch.Tensor) -> Any:
        layer: Any = cache.layers[self.layer_idx] if self.layer_idx < len(cache.layers) else None
        held = getattr(layer, "keys", None)
        if held is not None and held.dim() == 4 and held.shape[1] != key.shape[1]:
            raise ValueError(
                f"allfold: the cache has {held.shape[1]} key and value heads, but this rank holds"
                f" {key.shape[1]}; pass a cache that is empty, or that this model has filled"
            )
        if self.cuts_keys and held is None and getattr(layer, "is_compileable", False):
            # A static cache keeps this layout, so no step has to copy a part's keys and values.
            layer.lazy_initialization(key, value)
            layer.keys, layer.values = _packed_by_head(layer.keys), _packed_by_head(layer.values)
        return cache.update(key, value, self.layer_idx)

    def _check(self) -> None:
        if self.config._attn_implementation != "sdpa":
            raise ValueError(
                f"allfold: the model's attention is {self.config._attn_implementation!r}, but only"
                " 'sdpa' is computed part by part; call model.set_attn_implementation('sdpa')"
            )
        if self.training and self.attention_dropout > 0:
            raise ValueError(
                f"allfold: attention_dropout is {self.attention_dropout}, but a head's random"
                " numbers would depend on which rank holds it; set it to 0, or call model.eval()"
            )


def _cache_among(keywords: dict[str, Any]) -> Any:
    """Its keyword depends on the version of transformers."""
    from transformers import Cache

    caches = [
        each for each in keywords.values() if hasattr(each, "update") and not isinstance(each, dict)
    ]
    for cache in caches:
        if not isinstance(cache, Cache):
            raise TypeError(
                f"allfold: {type(cache).__name__} cannot hold a rank's parts; use a DynamicCache or"
                " a StaticCache"
            )
    return caches[0] if caches else None


def _packed_by_head(states: torch.Tensor) -> torch.Tensor:
    """With the heads outermost in memory, where the strides do not depend on their number."""
    by_head = packed(states.transpose(0, 1)).transpose(0, 1)
    return packed(by_head) if by_head.is_contiguous() else by_head


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    **keywords: Any,
) -> torch.Tensor:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    module = SimpleNamespace(num_key_value_groups=query.shape[1] // key.shape[1], is_causal=True)
    return sdpa_attention_forward(module, query, key, value, mask, **keywords)[0]


class _RepeatableOnGpu(torch.autograd.Function):
    """The default kernels add up gradients with atomics, in an order that changes between runs.

    So the backward pass computes the attention again, with the deterministic kernels. The forward
    pass only avoids cuDNN's, whose result in decode changes between runs too.
    """

    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(context: Any, attend: Any, *operands: torch.Tensor) -> torch.Tensor:
        context.attend = attend
        context.save_for_backward(*operands)
        with _without_cudnn():
            return attend(*operands)

    @staticmethod
    @once_differentiable
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        operands = [each.detach().requires_grad_() for each in context.saved_tensors]
        with torch.enable_grad(), _without_cudnn(), _deterministic_algorithms():
            return None, *torch.autograd.grad(context.attend(*operands), operands, gradient)


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


@contextlib.contextmanager
def _deterministic_algorithms() -> Iterator[None]:
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
