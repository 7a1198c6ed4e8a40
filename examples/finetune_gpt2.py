"""Fine-tunes distilgpt2 with DDP in bfloat16, once for each bucket size, and hashes the weights.

    pip install torch transformers
    torchrun --nproc-per-node 4 examples/finetune_gpt2.py --backends allfold gloo

With Allfold the hashes are equal, because its sums are deterministic for any bucket size and any
position in a bucket. It downloads the model (350 MB) from Hugging Face.
"""

import argparse
import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS_A_STEP = 32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["allfold"])
    parser.add_argument("--bucket-cap-mb", nargs="+", type=float, default=[1, 25])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    return parser.parse_args()


def loss_on(model: torch.nn.Module, rows: torch.Tensor) -> float:
    with torch.no_grad():
        return float(model.eval()(rows, labels=rows).loss)


def fine_tune(
    arguments: argparse.Namespace, rows: torch.Tensor, group: dist.ProcessGroup, bucket_mb: float
) -> str:
    torch.manual_seed(dist.get_rank())
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.bfloat16, attn_implementation="eager"
    ).to(arguments.device)
    parallel = DistributedDataParallel(model, process_group=group, bucket_cap_mb=bucket_mb)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    before = loss_on(model, rows[:4])
    model.train()
    for step in range(arguments.steps):
        row = rows[(step * dist.get_world_size() + dist.get_rank()) % len(rows)][None]
        optimizer.zero_grad()
        parallel(row, labels=row).loss.backward()
        optimizer.step()
    after = loss_on(model, rows[:4])
    digest = hashlib.sha256()
    for weights in model.parameters():
        digest.update(weights.detach().cpu().view(torch.uint8).numpy())
    return f"loss {before:.3f} to {after:.3f}, weights {digest.hexdigest()[:16]}"


def main() -> None:
    arguments = parse_arguments()
    if arguments.device == "cuda":
        # The GPU's own kernels must be deterministic too.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("allfold")
    text = " ".join(arguments.text.read_text().split())
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    rows = torch.tensor(tokens, device=arguments.device).unfold(0, TOKENS_A_STEP, TOKENS_A_STEP)
    for backend in arguments.backends:
        group = dist.new_group(backend=backend)
        for bucket_mb in arguments.bucket_cap_mb:
            summary = fine_tune(arguments, rows, group, bucket_mb)
            if dist.get_rank() == 0:
                print(f"{backend}, buckets of {bucket_mb:g} MB: {summary}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
