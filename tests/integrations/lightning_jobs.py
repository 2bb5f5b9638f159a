"""Training scripts for test_lightning.py. Each runs in a process of its own."""

import enum
import hashlib
import importlib
import math
import os
import resource
import signal
import warnings
from contextlib import suppress
from pathlib import Path

import lightning.pytorch
import pytorch_lightning
import torch
from torch.utils.data import DataLoader

import casckpt
from casckpt.integrations.lightning import CasckptIO
from tests.helpers.warm import await_push, die_once_pushed

SCORES = [5, 2, 4, 1, 6, 3]
"""By epoch; an epoch has 4 steps."""


class Size(enum.Enum):
    SMALL = "small"


class Hooks:
    def __init__(self, remote, kill_at, term_at, full_at, **hyper_parameters):
        super().__init__()
        self.save_hyperparameters(hyper_parameters)
        self.remote, self.kill_at, self.term_at, self.epochs = remote, kill_at, term_at, []
        self.full_at = full_at
        self.net = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 64))

    def on_train_epoch_start(self):
        self.epochs.append(self.current_epoch)

    def training_step(self, batch):
        self.rates[self.global_step] = self.trainer.optimizers[0].param_groups[0]["lr"]
        if self.global_step == self.nan_at:
            self.net[0].bias.data.fill_(math.nan)
        if self.global_step == self.kill_at:
            die_once_pushed(self.remote, self.kill_at // 4 * 4)
        if self.global_step == self.term_at:
            os.kill(os.getpid(), signal.SIGTERM)
        if self.global_step == self.full_at:
            await_push(self.remote, self.full_at // 4 * 4)
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        return (self.net(batch) - batch).square().mean()

    def validation_step(self, batch):
        self.log("score", float(self.scores[min(self.current_epoch, 5)]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.rate, total_steps=30)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Model(Hooks, lightning.pytorch.LightningModule):
    pass


class ModelOfOtherPackage(Hooks, pytorch_lightning.LightningModule):
    pass


PACKAGES = {"lightning": (lightning.pytorch, Model), "pytorch_lightning": (pytorch_lightning, ModelOfOtherPackage)}


def digest(weights):
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in weights.values())).hexdigest()


def fit(
    remote=None,
    *,
    stored=True,
    resume=True,
    epochs=6,
    kill_at=None,
    term_at=None,
    full_at=None,
    odd=False,
    activation=False,
    rate=1e-2,
    nan_at=None,
    name="main",
    keep_hyperparameters=None,
    own_handler=False,
    ranks=1,
    package="lightning",
    precision=None,
    scores=SCORES,
    first_checkpointing=None,
    **checkpointing,
):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    pl, model_class = PACKAGES[package]
    pl.seed_everything(0)
    extras = dict(size=Size.SMALL, root=Path("data"), layer=torch.nn.GELU) if odd else {}
    if activation:
        extras["act"] = torch.nn.Tanh()
    if own_handler:
        signal.signal(signal.SIGTERM, lambda *_: None)
    model = model_class(remote, kill_at, term_at, full_at, shape=(64, 256), **extras)
    model.rate, model.nan_at, model.rates, model.scores = rate, nan_at, {}, scores
    data = DataLoader(torch.randn(16 * ranks, 64), batch_size=4)
    events = []
    io = CasckptIO("ckpt", name, remotes=remote or (), precision=precision, on_event=events.append)
    defaults = dict(dirpath="pointers", filename="{epoch}", monitor="score", save_top_k=2, save_last=True)
    checkpoints = pl.callbacks.ModelCheckpoint(**defaults | checkpointing)
    first = [pl.callbacks.ModelCheckpoint("pointers", **first_checkpointing)] if first_checkpointing else []
    stopping = pl.callbacks.EarlyStopping("score", patience=9)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp_fork" if ranks > 1 else "auto",
        max_epochs=epochs,
        limit_val_batches=1,
        num_sanity_val_steps=0,
        plugins=[io] if stored else None,
        callbacks=[*first, checkpoints, stopping, pl.callbacks.Timer()],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        start = None if resume is True else resume
        if resume is True and stored:
            start = io.resume(checkpoints.dirpath, keep_hyperparameters=keep_hyperparameters)
        try:
            trainer.fit(model, data, data, ckpt_path=start)
        except SystemExit as stop:
            return dict(stopped_at=trainer.global_step, exit_code=stop.code)
    result = dict(
        epochs=model.epochs,
        rates=model.rates,
        events=[(event.kind, event.step, Path(event.url).name) for event in events],
        weights=digest(model.state_dict()),
        waited=stopping.wait_count,
        files={path.name: path.stat().st_size for path in Path(checkpoints.dirpath).iterdir()},
        warnings=[str(warning.message) for warning in caught if warning.category is casckpt.CasckptWarning],
    )
    trainer.validate(model, data, ckpt_path="best", verbose=False)
    return result | dict(best=digest(model.state_dict()))


class Squashed(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.squash = math.tanh
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.squash(1 + self.last_epoch / 9) for rate in self.base_lrs]


class ModelWithHelpers(lightning.pytorch.LightningModule):
    def __init__(self, optimizer_class):
        super().__init__()
        self.net, self.optimizer_class = torch.nn.Linear(64, 64, bias=False), optimizer_class

    def training_step(self, batch):
        return (self.net(batch) - batch).square().mean()

    def configure_optimizers(self):
        group = {"params": self.parameters(), "rank": 2, "update_proj_gap": 5, "scale": 1.0, "proj_type": "std"}
        optimizer = self.optimizer_class([group], no_deprecation_warning=True)
        return [optimizer], [{"scheduler": Squashed(optimizer), "interval": "step"}]


def fit_with_helpers():
    """With a projector in the optimizer's state, and a function in the scheduler's. Trains in two goes, and in one."""
    from galore_torch import GaLoreAdamW

    def train(name, epochs):
        pl, io = lightning.pytorch, CasckptIO("ckpt", name)
        pl.seed_everything(0)
        model, data = ModelWithHelpers(GaLoreAdamW), DataLoader(torch.randn(16, 64), batch_size=4)
        quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
        callbacks = [pl.callbacks.ModelCheckpoint(name)]
        trainer = pl.Trainer(accelerator="cpu", max_epochs=epochs, plugins=[io], callbacks=callbacks, **quiet)
        start = io.resume(name)
        trainer.fit(model, data, ckpt_path=start)
        return bool(start), digest(model.state_dict())

    train("broken", 1)
    return train("broken", 3), train("unbroken", 3)


def load(path, remote=None):
    checkpoint = CasckptIO("ckpt", remotes=remote or ()).load_checkpoint(path)
    return dict(epoch=checkpoint["epoch"], hyper_parameters=checkpoint["hyper_parameters"])


def save_before_requeue(remote):
    """Saves under the name that Lightning's handler of Slurm's warning uses. Returns the remote's steps right then."""
    CasckptIO("ckpt", remotes=[remote]).save_checkpoint({"global_step": 3}, "hpc_ckpt_1.ckpt")
    return [info.step for info in casckpt.Store(remote).ls()]


def gain_an_object_as_hyper_parameter():
    io = CasckptIO("ckpt")
    try:
        io.save_checkpoint({"global_step": 1, "hyper_parameters": {}}, "last.ckpt")
        io.save_checkpoint({"global_step": 2, "hyper_parameters": {"act": torch.nn.Tanh()}}, "last.ckpt")
    finally:
        io.teardown()


def remove_and_fork():
    """Removes the first of three checkpoints, and then loads one in a worker, as each rank under ddp_fork does."""
    io = CasckptIO("ckpt")
    for step in 1, 2, 3:
        io.save_checkpoint({"global_step": step, "optimizer_states": []}, f"{step}.ckpt")
    io.teardown()
    newest = io.resume(".")
    io.remove_checkpoint("1.ckpt")
    if not (worker := os.fork()):
        io.load_checkpoint(newest)
        io.teardown()
        os._exit(0)
    assert os.waitpid(worker, 0)[1] == 0
    io.teardown()


# Each job would otherwise import these again. Lightning does so only to ask whether a folder is in the cloud.
for _module in ("gcsfs", "s3fs", "adlfs", "omegaconf", "casckpt._state.frameworks.torch"):
    with suppress(ImportError):
        importlib.import_module(_module)
