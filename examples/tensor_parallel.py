"""Prints a hash of a Llama model's logits, and one of its gradients, under tensor parallelism.

    pip install torch transformers
    for n in 1 2 3 4 8; do torchrun --nproc-per-node $n examples/tensor_parallel.py; done

In 8 fixed parts, every run prints the same hashes. The ordinary way, which has one part for each
rank, prints new ones for each number of ranks. The model is small and random, unless --model names
one, such as HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import argparse
import copy
import hashlib
import os
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig

from allfold.torch.tensor_parallel import full_gradients, parallelize

ARCHITECTURE = {
    "vocab_size": 1000,
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
}


def hash_of(*tensors: torch.Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()[:16]


def hashes(model: Any, tokens: torch.Tensor) -> str:
    output = model(tokens, labels=tokens)
    output.loss.backward()
    gradients = full_gradients(model)
    ordered = (gradients[name] for name in sorted(gradients))
    return f"logits {hash_of(output.logits)}, gradients {hash_of(*ordered)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--model", help="a name at Hugging Face, or a folder")
    arguments = parser.parse_args()

    dist.init_process_group("allfold")
    # The CPU's results depend on the number of threads, which torchrun sets by the number of ranks.
    torch.set_num_threads(1)
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.manual_seed(0)
    dtype = getattr(torch, arguments.dtype)
    if arguments.model:
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**ARCHITECTURE), dtype=dtype)
    tokens = torch.randint(model.config.vocab_size, (2, 33)).to(arguments.device)

    for label, parts in (("8 parts", 8), ("ordinary", dist.get_world_size())):
        line = hashes(parallelize(copy.deepcopy(model), parts).to(arguments.device), tokens)
        if dist.get_rank() == 0:
            print(f"{label + ':':10}{line}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
