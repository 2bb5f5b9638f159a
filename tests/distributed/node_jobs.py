"""Training scripts for test_hosts.py. Each is one rank, on a test host, and trains until the step `stop`."""

import hashlib
import importlib
import importlib.util
import itertools
import os
import subprocess
import tempfile
import warnings
from pathlib import Path
from urllib.parse import urlsplit

import lightning.pytorch as pl
import torch
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, FullyShardedDataParallelPlugin, PartialState
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

import casckpt
from casckpt.integrations import _node_files
from casckpt.integrations.lightning import CasckptIO
from casckpt.integrations.transformers import CasckptCallback
from tests.helpers.hosts import Cluster, on_ranks
from tests.helpers.runs import eventually, steps_in
from tests.helpers.warm import await_push

HALFWAY, LAST = 4, 8


def interrupt(script, nodes, survivors=(), crash=False, **how):
    """Trains two ranks halfway, and then to the end. All hosts but the `survivors` are replaced by empty ones.

    With `crash`, the halfway step is saved but never pushed.
    """
    with Cluster(".") as cluster:
        server = cluster.add_minio()
        remote, route = server.new_url(), f"unreachable {urlsplit(server.endpoint).hostname}"
        hosts = [cluster.add() for _ in range(nodes)]
        if crash:
            with register_optimizer_step_post_hook(_crash_before_pushing(remote, route)):
                first = _train(hosts, script, remote, LAST, how)
            for host in hosts:
                host.configure(f"ip route delete {route}")
        else:
            first = _train(hosts, script, remote, HALFWAY, how)
        hosts = [host if node in survivors else cluster.add() for node, host in enumerate(hosts)]
        return dict(
            first=first,
            resumed=_train(hosts, script, remote, LAST, how),
            left=[sorted(path.name for path in host.disk.glob("out/*")) for host in hosts],
            **hosts[0].call(_look_at, remote),
        )


def _crash_before_pushing(remote, route):
    updates = itertools.count(1)

    def after_update(*_):
        step = next(updates)
        if step == HALFWAY - 1:
            await_push(remote, HALFWAY - 2)
            subprocess.run(["ip", "route", "add", *route.split()], check=True)
        if step == HALFWAY + 1:
            if torch.distributed.get_rank() == 0:
                eventually(lambda: HALFWAY in steps_in("ckpt", "main"))
            torch.distributed.barrier()
            os._exit(0)

    return after_update


def unbroken(script, nodes=1, remote=None, **how):
    """Without a remote, also without casckpt."""
    with Cluster(".") as cluster:
        return _train([cluster.add() for _ in range(nodes)], script, remote, LAST, how)


def _train(hosts, script, remote, stop, how):
    return on_ranks(hosts * (2 // len(hosts)), _as_rank, globals()[script], remote, stop, len(hosts), how)


def _as_rank(rank, script, remote, stop, nodes, how):
    restored, restore = [], _node_files.restore

    def restore_and_note(files, fetcher, folder, overwrite):
        restored.extend(file.path for file in files)
        restore(files, fetcher, folder, overwrite=overwrite)

    _node_files.restore = restore_and_note
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = script(remote, stop, nodes, **how) | dict(restored=restored)
    return result | dict(warnings=[str(each.message) for each in caught if each.category is casckpt.CasckptWarning])


def _look_at(remote):
    store = casckpt.Store(remote)
    return dict(steps=[info.step for info in store.ls()], files={each.file for each in store.show().tensors})


def _zero_config(sharding):
    zero = {"stage": int(sharding[-1]), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero}


def _pass_for_gpus():
    """Accelerate ignores its FSDP plugin unless it has found GPUs. Nothing else in it needs them."""
    PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU


def _start_deepspeed_on_cpus():
    """Accelerate starts its ranks only where it finds an accelerator, and otherwise takes each for the only one."""
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)


def _outcome(model, steps):
    """`weights` are this rank's own."""
    own = [getattr(each, "ds_tensor", each).detach() for each in model.parameters()]
    flat = torch.cat([(each.to_local() if isinstance(each, DTensor) else each).flatten() for each in own])
    return dict(weights=hashlib.sha256(flat.numpy().tobytes()).hexdigest(), steps=steps)


def _network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 128), nn.Tanh(), nn.Linear(128, 32))


def _gpt():
    return GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))


class _Stopper(TrainerCallback):
    def __init__(self, stop):
        self.stop, self.steps = stop, []

    def on_step_end(self, args, state, control, **_):
        self.steps.append(state.global_step)
        control.should_training_stop |= state.global_step == self.stop


def _leave_files_of_the_other_rank(folder, rank):
    """As a job does that was killed in a save, and in which this node had the other rank."""
    (path := folder / ("optimizer_0/.metadata" if rank else "rng_state_1.pth")).parent.mkdir(parents=True)
    path.write_bytes(b"half")


def trainer(remote, stop, nodes, sharding, on_each_node=True):
    set_seed(0)
    options = dict(use_cpu=True, ddp_backend="gloo")
    if sharding.startswith("fsdp"):
        kind = "FULL_STATE_DICT" if sharding.endswith("full") else "SHARDED_STATE_DICT"
        options |= dict(fsdp=True, fsdp_config={"version": 2, "state_dict_type": kind})
    elif sharding.startswith("zero"):
        _start_deepspeed_on_cpus()
        options = dict(deepspeed=_zero_config(sharding))
    args = TrainingArguments(
        "out",
        max_steps=LAST,
        per_device_train_batch_size=4,
        learning_rate=1e-2,
        optim="adamw_torch",
        save_steps=2,
        save_total_limit=2,
        save_on_each_node=nodes > 1 and on_each_node,
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    if sharding.startswith("fsdp"):
        _pass_for_gpus()
    if remote and nodes > 1 and on_each_node and stop == HALFWAY:
        _leave_files_of_the_other_rank(Path(f"out/checkpoint-{stop}"), args.process_index)
    model = _gpt()
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (40, 8))]
    stopper, callback = _Stopper(stop), remote and CasckptCallback(args, "ckpt", remotes=[remote])
    job = Trainer(model, args, train_dataset=rows, callbacks=[stopper, callback] if callback else [stopper])
    try:
        job.train(resume_from_checkpoint=callback and callback.resume())
    except casckpt.CasckptError as error:
        if on_each_node:
            raise
        return dict(refusal=str(error))
    return _outcome(model, stopper.steps)


def accelerate(remote, stop, nodes, sharding, as_folder=False):
    if sharding.startswith("fsdp"):
        PartialState(cpu=True)
        _pass_for_gpus()
        accelerator = Accelerator(cpu=True, fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
    else:
        _start_deepspeed_on_cpus()
        config = _zero_config(sharding) | {"checkpoint": {"use_node_local_storage": True}}
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config))
    model = _network()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    torch.manual_seed(accelerator.process_index)

    def train(steps, save):
        for step in steps:
            accelerator.backward(model(torch.randn(4, 32)).square().mean())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if step % 2 == 0:
                save(step)
        return _outcome(model, list(steps))

    def save_folder(step):
        accelerator.save_state(folder := f"out/{step}")
        accelerator.wait_for_everyone()
        run.save(step, {}, files={"state": casckpt.PerRank(folder)} if accelerator.is_local_main_process else None)

    if not remote:
        return train(range(1, stop + 1), lambda step: None)
    with casckpt.Run("ckpt", remotes=[remote], keep=casckpt.Keep(last=2)) as run:
        if not as_folder:
            state = {"accelerator": accelerator}
            return train(range(run.resume(state) + 1, stop + 1), lambda step: run.save(step, state))
        if start := run.resume({}):
            with accelerator.local_main_process_first():
                if accelerator.is_local_main_process:
                    run.restore_files("out/resumed", start)
            accelerator.load_state("out/resumed/state")
        return train(range(start + 1, stop + 1), save_folder)


class _Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.steps = _network(), []

    def configure_model(self):
        if self.device_mesh and not isinstance(self.net[0].weight, DTensor):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        self.steps.append(self.global_step + 1)
        return (self.net(batch) - batch).square().mean()

    def validation_step(self, batch):
        self.log("loss", (self.net(batch) - batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.trainer.model.parameters(), 1e-2)


class _FsdpOnCpus(pl.strategies.FSDPStrategy):
    """Lightning refuses the class itself without GPUs, but not a subclass."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


class _DeepSpeedOnCpus(pl.strategies.DeepSpeedStrategy):
    """Without Lightning's checks for CUDA devices."""

    root_device = torch.device("cpu", 0)

    def setup_environment(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def lightning(remote, stop, nodes, sharding):
    strategy = {
        "ddp": pl.strategies.DDPStrategy,
        "fsdp1": lambda: _FsdpOnCpus(state_dict_type="sharded"),
        "fsdp2": lambda: pl.strategies.ModelParallelStrategy(2, 1),
        "fsdp2-full": lambda: pl.strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=False),
        "zero2": lambda: _DeepSpeedOnCpus(config=_zero_config(sharding), process_group_backend="gloo"),
    }[sharding]()
    given = None if sharding == "ddp" else strategy
    io, model = remote and CasckptIO("ckpt", remotes=[remote], strategy=given), _Module()
    job = pl.Trainer(
        accelerator="cpu",
        num_nodes=nodes,
        devices=2 // nodes,
        strategy=strategy,
        max_epochs=stop // 2,
        plugins=[TorchElasticEnvironment(), io] if io else [TorchElasticEnvironment()],
        callbacks=[pl.callbacks.ModelCheckpoint("out", "{step}", enable_version_counter=False)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        limit_val_batches=0,
    )
    job.fit(model, DataLoader(torch.randn(16, 32), batch_size=4), ckpt_path=io and io.resume("out"))
    return _outcome(model, model.steps)


def _warm_up():
    """Does once what would cost every rank seconds, since the ranks are forks of this process."""
    for module in ("boto3", "torch.distributed.checkpoint.state_dict", "casckpt._state.frameworks.accelerate"):
        importlib.import_module(module)
    with tempfile.TemporaryDirectory() as folder:
        _gpt().save_pretrained(folder)
    if importlib.util.find_spec("deepspeed"):
        # It would otherwise compile its own all-reduce.
        importlib.import_module("deepspeed").ops.__compatible_ops__["deepspeed_shm_comm"] = False
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")


_warm_up()
