"""Trains a tiny GPT-2 with Hugging Face's Trainer. The script has no Allfold code.

allfold run --gloo torchrun --standalone --nproc-per-node 2 hf_trainer.py
"""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
)
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (64, 16))]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=4,
        learning_rate=0.01,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=data).train()

print(f"weights {sum(p.abs().sum().item() for p in model.parameters())}\n", end="")
