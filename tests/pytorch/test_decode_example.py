"""examples/decode.py agrees with the unsharded model of Hugging Face. It downloads nothing."""

import importlib.util
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from python.harness import finish
from pytorch.ranks import on_ranks
from pytorch.test_as_gloo import store

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="no transformers"
)
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "decode.py")


def random_model(example, **changes):
    torch.manual_seed(0)
    config = example["LlamaConfig"](**example["ARCHITECTURE"] | changes)
    return example["AutoModelForCausalLM"].from_config(config, dtype=torch.float32)


@torch.no_grad()
def compare_logits(example, device, **changes):
    model = random_model(example, num_hidden_layers=2, vocab_size=300, **changes).to(device)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.copy_(torch.rand(weight.shape) + 0.5)
    tokens = [1, 17, 250, 4, 99, 8, 123]
    shard = example["ModelShard"](model)
    logits = [shard.next_logits(tokens[:4]), *(shard.next_logits([token]) for token in tokens[4:])]
    expected = model(torch.tensor([tokens], device=device)).logits[0, 3:]
    torch.testing.assert_close(torch.stack(logits), expected, rtol=0, atol=1e-3)


@on_ranks(4)
def test_logits_on_four_ranks_and_on_two(rank, device):
    example = runpy.run_path(EXAMPLE)
    compare_logits(example, device)
    # One rank has no head.
    compare_logits(example, device, num_attention_heads=3, num_key_value_heads=1)
    pair = store(f"pair {rank // 2}")
    dist.destroy_process_group()
    dist.init_process_group("allfold", store=pair, rank=rank % 2, world_size=2)
    compare_logits(example, device)


def test_the_command_with_random_weights():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    flags = ["--random-weights", "--dtype", "float32", "--tokens", "4", "Hi"]
    run = finish([*launcher, EXAMPLE, *flags], timeout=110)
    assert run.returncode == 0, run.stderr
    model = random_model(runpy.run_path(EXAMPLE))
    expected = model.generate(torch.tensor([[1, *b"Hi"]]), max_new_tokens=4, do_sample=False)
    assert run.stdout.strip() == str(expected[0, 3:].tolist())
