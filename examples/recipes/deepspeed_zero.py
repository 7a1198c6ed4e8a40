"""Fits a line with DeepSpeed's ZeRO, stages 1 to 3. The script has no Allfold code.

DS_ACCELERATOR=cpu allfold run --gloo deepspeed --num_accelerators 2 deepspeed_zero.py
"""

import deepspeed
import torch

deepspeed.init_distributed()
torch.manual_seed(0)
rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
batches = torch.randn(4, size, 8, 8)[:, rank]

total = 0.0
for stage in (1, 2, 3):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), lr=0.01),
        config={
            "train_micro_batch_size_per_gpu": 8,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 4096},
        },
    )
    for x in batches:
        engine.backward(torch.nn.functional.mse_loss(engine(x), x.sum(1, keepdim=True)))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        total += sum(p.abs().sum().item() for p in model.parameters())

print(f"weights {total}\n", end="")
torch.distributed.destroy_process_group()
