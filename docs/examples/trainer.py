"""Transformers' Trainer. Kill it and run it again, even on an empty disk: it goes on from its last checkpoint.

python trainer.py REMOTE      a folder, s3://..., gs://... or hf://...
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from casckpt.integrations.transformers import CasckptCallback

set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
rows = [{"input_ids": row, "labels": row} for row in (torch.randint(64, (144, 1)) + torch.arange(16)) % 64]

args = TrainingArguments(
    "out",
    max_steps=40,
    learning_rate=1e-2,
    eval_strategy="steps",
    eval_steps=10,
    save_steps=10,
    save_total_limit=2,
    load_best_model_at_end=True,
    disable_tqdm=True,
)
callback = CasckptCallback(args, "ckpt", remotes=[sys.argv[1]], time_limit="9h")
trainer = Trainer(model, args, train_dataset=rows[:128], eval_dataset=rows[128:], callbacks=[callback])
trainer.train(resume_from_checkpoint=callback.resume())

if trainer.state.global_step >= trainer.state.max_steps:  # Otherwise the time limit stopped it.
    trainer.save_model("final")
