"""Seven libraries, each with its own folders and its logs beside the checkpoints: defaults.py LIBRARY SECONDS_A_SAVE.

Each writes into the current folder, saves eight times, and resumes from what it finds there. It prints the step and a
sum of the weights with each save, and when it has resumed.
"""

import glob
import os
import re
import sys
import time
from unittest import mock

import numpy as np

SAVES = 8
os.environ.update(HF_HUB_OFFLINE="1", KERAS_BACKEND="torch")


def report(event, step, weights):
    total = sum(float(np.asarray(getattr(w, "detach", lambda w=w: w)(), np.float64).sum()) for w in weights)
    print(f"\n{event} {int(step)} {total!r}", flush=True)
    if event == "saving":
        time.sleep(float(sys.argv[2]))


def highest(pattern):
    return max(glob.glob(pattern), key=lambda path: int(re.findall("[0-9]+", os.path.basename(path))[-1]), default=None)


def network():
    import torch

    return torch.nn.Sequential(torch.nn.Linear(16, 256), torch.nn.Tanh(), torch.nn.Linear(256, 16))


def transformers():
    import torch
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, labels):
            return {"loss": (self.net(labels) - labels).square().mean()}

    class Reporter(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            report("resumed", state.global_step, model.parameters())

        def on_save(self, args, state, control, model, **_):
            report("saving", state.global_step, model.parameters())

    arguments = TrainingArguments(max_steps=4 * SAVES, save_steps=4, logging_steps=1, use_cpu=True, report_to=[])
    trainer = Trainer(Model(), arguments, train_dataset=[{"labels": row} for row in torch.randn(64, 16)])
    trainer.add_callback(Reporter)
    trainer.train(resume_from_checkpoint=highest(f"{arguments.output_dir}/checkpoint-*"))
    trainer.save_model()


def lightning():
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            self.log("loss", loss := (self.net(batch) - batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_start(self):
            report("resumed", self.global_step, self.parameters())

        def on_save_checkpoint(self, checkpoint):
            report("saving", self.global_step, self.parameters())

    trainer = lightning.Trainer(accelerator="cpu", max_epochs=SAVES, log_every_n_steps=1)
    data = torch.utils.data.DataLoader(torch.randn(16, 16), batch_size=4)
    trainer.fit(Model(), data, ckpt_path=highest("lightning_logs/*/checkpoints/*.ckpt"))


def accelerate():
    import torch
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration(".", automatic_checkpoint_naming=True, total_limit=3)
    accelerator, model = Accelerator(cpu=True, project_config=project), network()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    if last := highest("checkpoints/checkpoint_*"):
        accelerator.load_state()
        report("resumed", last.rpartition("_")[2], model.parameters())
        project.iteration = int(last.rpartition("_")[2]) + 1
    while project.iteration < SAVES:
        accelerator.backward(model(torch.randn(4, 16)).square().mean())
        optimizer.step()
        report("saving", project.iteration, model.parameters())
        accelerator.save_state()


def stable_baselines3():
    from stable_baselines3 import DQN
    from stable_baselines3.common.callbacks import CheckpointCallback
    from stable_baselines3.common.logger import configure

    class Reporter(CheckpointCallback):
        def _on_step(self):
            if self.n_calls % self.save_freq == 0:
                report("saving", self.num_timesteps, self.model.policy.parameters())
            return super()._on_step()

    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=1000, learning_starts=10, device="cpu")
    if last := highest("logs/rl_model_*_steps.zip"):
        model = DQN.load(last, model.get_env(), device="cpu")
        model.load_replay_buffer(f"logs/rl_model_replay_buffer_{model.num_timesteps}_steps.pkl")
        report("resumed", model.num_timesteps, model.policy.parameters())
    model.set_logger(configure("logs", ["csv", "json", "log"]))
    saver = Reporter(100, "logs", save_replay_buffer=True)
    model.learn(100 * SAVES - model.num_timesteps, saver, reset_num_timesteps=False, log_interval=1)


def timm():
    import torch

    # PyPI's torchvision does not load beside a CPU build of torch. timm imports it, but saves and resumes without it.
    for name in ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"):
        sys.modules[f"torchvision{name}"] = mock.MagicMock(FrozenBatchNorm2d=type("Unused", (torch.nn.Module,), {}))
    from timm import models, utils

    model, start = network(), 0
    optimizer = torch.optim.AdamW(model.parameters())
    if last := max(glob.glob("output/train/*/last.pth.tar"), default=None):
        start = models.resume_checkpoint(model, last, optimizer)
        report("resumed", start - 1, model.parameters())
    folder = utils.get_outdir("output/train", time.strftime("%Y%m%d-%H%M%S-network-16"))
    saver = utils.CheckpointSaver(model, optimizer, checkpoint_dir=folder, recovery_dir=folder, max_history=3)
    for epoch in range(start, SAVES):
        model(torch.randn(4, 16)).square().mean().backward()
        optimizer.step()
        report("saving", epoch, model.parameters())
        utils.update_summary(epoch, {"loss": 1}, {"top1": epoch % 3}, f"{folder}/summary.csv", write_header=not epoch)
        saver.save_checkpoint(epoch, metric=epoch % 3)


def keras():
    import keras

    class Reporter(keras.callbacks.Callback):
        first = True

        def on_epoch_begin(self, epoch, logs):
            if self.first:
                report("resumed", epoch, self.model.get_weights())
            self.first = False

        def on_epoch_end(self, epoch, logs):
            report("saving", epoch + 1, self.model.get_weights())

    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(256, "tanh"), keras.layers.Dense(16)])
    model.compile("adamw", "mse")
    callbacks = [
        Reporter(),
        keras.callbacks.BackupAndRestore("backup"),
        keras.callbacks.CSVLogger("log.csv", append=True),
    ]
    model.fit(data := np.random.standard_normal((32, 16)), data, epochs=SAVES, callbacks=callbacks, verbose=2)
    model.save("model.keras")


def orbax():
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(max_to_keep=3)
    with ocp.CheckpointManager(os.path.abspath("checkpoints"), options=options) as manager:
        state, start = {"w": np.zeros(5000, np.float32)}, manager.latest_step() or 0
        if start:
            state = manager.restore(start, args=ocp.args.StandardRestore(state))
            report("resumed", start, state.values())
        for step in range(start + 1, SAVES + 1):
            state = {"w": state["w"] + np.random.standard_normal(5000).astype(np.float32)}
            report("saving", step, state.values())
            manager.save(step, args=ocp.args.StandardSave(state))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
