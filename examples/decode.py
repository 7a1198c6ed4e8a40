"""Decodes SmolLM2-135M-Instruct with tensor parallelism and the fused all-reduce and RMSNorm.

    pip install torch transformers
    torchrun --nproc-per-node 4 examples/decode.py "What is the capital of France?"

It downloads the model (270 MB) from Hugging Face. --random-weights needs no network, and prints
token ids. Any number of ranks works, because the heads need not divide evenly among them.
"""

import argparse
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import linear, scaled_dot_product_attention, silu
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from allfold.torch import all_reduce_rms_norm

ARCHITECTURE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rope_theta": 100000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "initializer_range": 1 / 24,
}


def own_share(count: int) -> torch.Tensor:
    """This rank's indices among `count`."""
    return torch.arange(count).tensor_split(dist.get_world_size())[dist.get_rank()]


class LayerShard:
    """A rank's heads and feed-forward columns of one layer. Each half gives a partial sum."""

    def __init__(self, layer: Any, config: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        heads = own_share(config.num_attention_heads)
        # Ranks whose heads share a key and value head each keep a copy of it.
        shared, self.key_of_head = (heads // attention.num_key_value_groups).unique(
            return_inverse=True
        )
        by_head = (-1, attention.head_dim, config.hidden_size)
        self.query = attention.q_proj.weight.view(by_head)[heads]
        self.key = attention.k_proj.weight.view(by_head)[shared]
        self.value = attention.v_proj.weight.view(by_head)[shared]
        self.output = attention.o_proj.weight.T.reshape(by_head)[heads]
        self.keys = self.values = self.key.new_empty(len(shared), 0, attention.head_dim)
        columns = own_share(config.intermediate_size)
        self.gate, self.up = mlp.gate_proj.weight[columns], mlp.up_proj.weight[columns]
        self.down = mlp.down_proj.weight[:, columns]
        self.first_norm = layer.input_layernorm.weight
        self.second_norm = layer.post_attention_layernorm.weight

    def attend(self, x: torch.Tensor, rotation: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        if len(self.query) == 0:
            return torch.zeros_like(x)
        queries, keys = apply_rotary_pos_emb(x @ self.query.mT, x @ self.key.mT, *rotation, 0)
        self.keys = torch.cat([self.keys, keys[0]], 1)
        self.values = torch.cat([self.values, x @ self.value.mT], 1)
        keys, values = self.keys[None, self.key_of_head], self.values[None, self.key_of_head]
        mixed = scaled_dot_product_attention(queries, keys, values, is_causal=len(x) > 1)
        return torch.einsum("htd,hdc->tc", mixed[0], self.output).contiguous()

    def feed_forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(silu(linear(x, self.gate)) * linear(x, self.up), self.down)


class ModelShard:
    """Takes a prompt, and then one token at a time. Every rank has the whole embedding."""

    def __init__(self, model: Any) -> None:
        self.layers = [LayerShard(layer, model.config) for layer in model.model.layers]
        self.norms = [layer.first_norm for layer in self.layers] + [model.model.norm.weight]
        self.embed, self.rotate = model.model.embed_tokens, model.model.rotary_emb
        self.head, self.eps = model.lm_head, model.config.rms_norm_eps
        self.position = 0

    def next_logits(self, tokens: list[int]) -> torch.Tensor:
        device = self.embed.weight.device
        residual = self.embed(torch.tensor(tokens, device=device))
        positions = torch.arange(self.position, self.position + len(tokens), device=device)
        rotation = self.rotate(residual, positions[None])
        self.position += len(tokens)
        x = torch.rms_norm(residual, self.norms[0].shape, self.norms[0], self.eps)
        for layer, next_norm in zip(self.layers, self.norms[1:], strict=True):
            # Each call sums the ranks' partial sums, adds that to the residual, and normalizes.
            x = layer.attend(x, rotation)
            x = all_reduce_rms_norm(x, layer.second_norm, self.eps, residual=residual)
            x = layer.feed_forward(x)
            x = all_reduce_rms_norm(x, next_norm, self.eps, residual=residual)
        return self.head(x[-1])


def decode(shard: ModelShard, tokens: list[int], most: int, end: int | None) -> Iterator[int]:
    """Greedily. Rank 0 chooses, in case the ranks' matrix products round differently."""
    for _ in range(most):
        choice = shard.next_logits(tokens).argmax().cpu()
        dist.broadcast(choice, 0)
        tokens = [int(choice)]
        if tokens[0] == end:
            return
        yield tokens[0]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--random-weights", action="store_true")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.set_grad_enabled(False)
    dist.init_process_group("allfold")
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dtype = getattr(torch, arguments.dtype)
    if arguments.random_weights:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(LlamaConfig(**ARCHITECTURE), dtype=dtype)
        prompt, end, show = [1, *arguments.prompt.encode()], None, str
    else:
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        chat = [{"role": "user", "content": arguments.prompt}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        prompt, end, show = tokenizer.encode(text), tokenizer.eos_token_id, tokenizer.decode
    shard = ModelShard(model.to(arguments.device))
    del model
    answer = list(decode(shard, prompt, arguments.tokens, end))
    if dist.get_rank() == 0:
        print(show(answer))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
