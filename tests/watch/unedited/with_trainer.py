"""An ordinary Trainer script. The best checkpoint is the first, and is loaded at the end."""

import os

import torch
from transformers import Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 256), torch.nn.Dropout(), torch.nn.Linear(256, 16))

    def forward(self, inputs, labels):
        return {"loss": ((outputs := self.net(inputs)) - labels).square().mean(), "logits": outputs}


set_seed(0)
rows = [{"inputs": row, "labels": row} for row in torch.randn(24, 16)]
arguments = TrainingArguments(
    "out",
    max_steps=32,
    per_device_train_batch_size=4,
    learning_rate=1e-2,
    save_steps=4,
    save_total_limit=2,
    eval_strategy="steps",
    eval_steps=4,
    load_best_model_at_end=True,
    metric_for_best_model="step",
    greater_is_better=False,
    use_cpu=True,
    disable_tqdm=True,
    report_to=[],
)
trainer = Trainer(
    Model(),
    arguments,
    train_dataset=rows,
    eval_dataset=rows[:4],
    compute_metrics=lambda _: {"step": trainer.state.global_step},
)
trainer.train(resume_from_checkpoint=get_last_checkpoint("out") if os.path.isdir("out") else None)
moments = [state["exp_avg"] for state in trainer.optimizer.state.values()]
print("result", [tensor.double().sum().item() for tensor in (*trainer.model.parameters(), *moments)])
