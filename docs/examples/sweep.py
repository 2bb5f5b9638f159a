"""Three Trainer forks of a colleague's run, each with its own learning rate. Run it again, and they go on.

python sweep.py SOURCE REMOTE      SOURCE is the remote of trainer.py, and is only read
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import casckpt
from casckpt.integrations.transformers import CasckptCallback

source, remote = sys.argv[1:]

for lr in (0.0001, 0.001, 0.01):
    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
    rows = [{"input_ids": row, "labels": row} for row in (torch.randint(64, (144, 1)) + torch.arange(16)) % 64]

    name, keep = f"lr-{lr}", casckpt.Keep(last=3, best="eval_loss")
    args = TrainingArguments(
        f"out/{name}",
        max_steps=80,
        learning_rate=lr,
        eval_strategy="steps",
        eval_steps=10,
        save_steps=10,
        disable_tqdm=True,
    )
    callback = CasckptCallback(args, "ckpt", name, keep=keep, remotes=[remote], config={"lr": lr})
    trainer = Trainer(model, args, train_dataset=rows[:128], eval_dataset=rows[128:], callbacks=[callback])
    start = callback.resume() or callback.resume("main:latest", source=source, allow_changes=["lr"])
    trainer.train(resume_from_checkpoint=start)
