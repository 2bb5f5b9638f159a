"""Training scripts for test_trainer.py. Each runs in a process of its own."""

import hashlib
import multiprocessing
import os
import signal
import socket
import tempfile
import time
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from accelerate import DistributedType
from accelerate.utils import operations
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import model as lora
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    set_seed,
)

import casckpt
from casckpt.integrations.transformers import CasckptCallback
from tests.helpers.clock import MovableClock
from tests.helpers.mishaps import around
from tests.helpers.runs import die
from tests.helpers.warm import die_once_pushed

BEST_STEP = 4


def digest(model):
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())).hexdigest()


def gpt():
    return GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))


class Watcher(TrainerCallback):
    """Notes what is on the disk, and interrupts."""

    def __init__(self, remote, kill_at, term_at, step_seconds):
        self.remote, self.kill_at, self.term_at, self.step_seconds = remote, kill_at, term_at, step_seconds
        self.clock = MovableClock().install(pytest.MonkeyPatch()) if step_seconds else None
        self.steps, self.folders, self.digests, self.options = [], {}, {}, {}

    def on_step_begin(self, args, state, control, optimizer, **_):
        self.options[state.global_step + 1] = [(each["lr"], each["weight_decay"]) for each in optimizer.param_groups]
        if state.global_step + 1 == self.term_at:
            os.kill(os.getpid(), signal.SIGTERM)
        if self.step_seconds:
            self.clock.advance(self.step_seconds)

    def on_step_end(self, args, state, control, model, **_):
        self.steps.append(state.global_step)
        self.digests[state.global_step] = digest(model)
        if state.global_step == self.kill_at and not self.remote:
            die()
        if state.global_step == self.kill_at:
            die_once_pushed(self.remote, self.kill_at // state.save_steps * state.save_steps)

    def on_save(self, args, state, control, **_):
        self.folders[state.global_step] = folders(args)


def folders(args):
    return sorted(int(path.name.split("-")[1]) for path in Path(args.output_dir).glob("checkpoint-*"))


def train(
    remote=None,
    *,
    peft=False,
    stored=True,
    resume="latest",
    kill_at=None,
    term_at=None,
    step_seconds=0,
    only_trainers_handler=False,
    again=False,
    start=None,
    fork=None,
    keep_hyperparameters=None,
    bias_rate=None,
    own_handler=False,
    nan_at=None,
    options=(),
    **arguments,
):
    set_seed(0)
    if own_handler:
        signal.signal(signal.SIGTERM, lambda *_: None)
    model = gpt()
    if peft:
        lora.is_bnb_available = lora.is_bnb_4bit_available = lambda: False  # Importing bitsandbytes takes seconds.
        model = get_peft_model(model, LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM", fan_in_fan_out=True))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (24, 8))]
    defaults = dict(
        output_dir="out",
        max_steps=12,
        per_device_train_batch_size=4,
        learning_rate=1e-2,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        save_total_limit=1,
        load_best_model_at_end=True,
        metric_for_best_model="distance",
        greater_is_better=False,
        disable_tqdm=True,
        use_cpu=True,
        report_to=[],
    )
    args = TrainingArguments(**defaults | arguments)
    watcher = Watcher(remote, kill_at, term_at, step_seconds)
    exit_code, optimizer = 0, None
    if bias_rate:
        biases, weights = ([each for each in model.parameters() if each.ndim == ndim] for ndim in (1, 2))
        optimizer = torch.optim.AdamW([{"params": weights}, {"params": biases, "lr": bias_rate}], args.learning_rate)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        events = []
        options = dict(options, remotes=remote or (), on_event=events.append)
        callback = CasckptCallback(args, "ckpt", **options) if stored else None
        trainer = Trainer(
            model,
            args,
            train_dataset=rows[:20],
            eval_dataset=rows[20:],
            callbacks=[callback, watcher] if stored else [watcher],
            optimizers=(optimizer, None),
            compute_metrics=lambda _: {"distance": abs(trainer.state.global_step - BEST_STEP)},
        )
        if only_trainers_handler:
            trainer.add_callback(OnlyTrainersHandler(trainer))
        if nan_at:
            trainer.add_callback(Diverging(nan_at))
        if stored and resume:
            start = callback.resume(resume, keep_hyperparameters=keep_hyperparameters)
        try:
            trainer.train(resume_from_checkpoint=start or (fork and callback.resume(fork)))
        except SystemExit as stop:
            exit_code = stop.code
        if again:
            trainer.train()
    return dict(
        exit_code=exit_code,
        options=watcher.options,
        weights=digest(model),
        digests=watcher.digests,
        steps=watcher.steps,
        events=[(event.kind, event.step) for event in events],
        folders=watcher.folders | {"end": folders(args)},
        evaluated=[entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry],
        warnings=[str(warning.message) for warning in caught if warning.category is casckpt.CasckptWarning],
    )


class Diverging(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == self.step:
            next(model.parameters()).data.fill_(float("nan"))


class OnlyTrainersHandler(TrainerCallback):
    """Lets Trainer's SIGTERM checkpoint come first, as it does when a step outlasts its three-second wait."""

    def __init__(self, trainer):
        (self.manager,) = (c.jit_manager for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager"))

    def on_train_begin(self, args, state, control, **_):
        signal.signal(signal.SIGTERM, lambda *_: setattr(self.manager, "is_checkpoint_requested", True))


def _on_two_ranks(function):
    """Returns what `function(rank)` returns in each of two forked processes."""
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    ranks = [context.Process(target=lambda rank=rank: results.put(function(rank))) for rank in range(2)]
    for process in ranks:
        process.start()
    try:
        return [results.get(timeout=90) for _ in ranks]
    finally:
        for process in ranks:
            process.join(5)
            process.kill()


def _on_two_gloo_ranks(function):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def as_rank(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        # Otherwise Transformers 4 loads its optimizer onto "cpu:0", which torch 2.4 refuses.
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        return function(rank)

    return _on_two_ranks(as_rank)


def train_on_two_ranks(term_at=None, **arguments):
    return _on_two_gloo_ranks(lambda rank: train(ddp_backend="gloo", term_at=term_at if rank else None, **arguments))


def outlast_ddp_timeout(remote):
    """Calls the callback as Trainer would. Rank 0's last push, and then its download, take longer than a collective."""

    def as_rank(rank):
        args = TrainingArguments("out", use_cpu=True, report_to=[], ddp_backend="gloo")
        callback, control = CasckptCallback(args, "ckpt", remotes=[remote]), TrainerControl()
        callback.on_train_begin(args, state := TrainerState(), control)
        state.global_step = 1
        (folder := Path("out/checkpoint-1")).mkdir(parents=True, exist_ok=True)
        torch.save(torch.get_rng_state(), folder / f"rng_state_{rank}.pth")
        if not rank:
            state.save_to_json(folder / "trainer_state.json")
        torch.distributed.barrier()
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
        with _slow_once("put", remote):
            callback.on_save(args, state, control)
            callback.on_train_end(args, state, control)
        with _slow_once("get", remote):
            resumed = CasckptCallback(args, "empty", remotes=[remote]).resume()
        try:
            CasckptCallback(args, "empty", remotes=[remote]).resume(7)
        except casckpt.CasckptError as error:
            return resumed, str(error)

    return _on_two_gloo_ranks(as_rank)


def _slow_once(method, remote):
    pauses = [3]

    def slowly(folder, name, perform):
        if str(folder) == remote and name.startswith("packs/") and pauses:
            time.sleep(pauses.pop())
        return perform()

    return around(method, slowly)


class XlaCollectives:
    """Stands in for `torch_xla.core.xla_model` in one of two processes."""

    REDUCE_SUM = "sum"

    def __init__(self, rank, pipe):
        self.rank, self.pipe = rank, pipe

    def mark_step(self):
        pass

    def mesh_reduce(self, tag, value, function):
        self.pipe.send(value)
        other = self.pipe.recv()
        return function([other, value] if self.rank else [value, other])

    def all_reduce(self, kind, tensors, scale):
        for tensor in tensors:
            tensor.fill_(self.mesh_reduce(kind, tensor.item(), sum))


def imitate_two_tpu_ranks(term_at):
    """Calls the callback as Trainer would, with Accelerate in its XLA mode. Only rank 1 gets the SIGTERM."""
    pipes = multiprocessing.Pipe()

    def as_rank(rank):
        args = TrainingArguments("out", use_cpu=True, report_to=[])
        vars(args.distributed_state).update(distributed_type=DistributedType.XLA, num_processes=2, process_index=rank)
        operations.xm = XlaCollectives(rank, pipes[rank])
        callback, control = CasckptCallback(args, "ckpt"), TrainerControl()
        resumed = callback.resume()
        state = TrainerState.load_from_json(f"{resumed}/trainer_state.json") if resumed else TrainerState()
        callback.on_train_begin(args, state, control)
        while not control.should_training_stop:
            state.global_step += 1
            if rank == 1 and state.global_step == term_at:
                signal.raise_signal(signal.SIGTERM)
            callback.on_step_end(args, state, control)
            if control.should_save:
                folder = Path(f"out/checkpoint-{state.global_step}")
                folder.mkdir(parents=True, exist_ok=True)
                if rank == 0:
                    state.save_to_json(folder / "trainer_state.json")
                else:
                    time.sleep(0.2)  # Rank 0 has to wait for the slower rank's file.
                torch.save(torch.get_rng_state(), folder / f"rng_state_{rank}.pth")
                callback.on_save(args, state, control)
        with pytest.raises(SystemExit, match="143"):
            callback.on_train_end(args, state, control)
        assert not torch.distributed.is_initialized()
        return dict(resumed=resumed, stopped_at=state.global_step)

    return _on_two_ranks(as_rank)


# The first `save_pretrained` of a process compiles a thousand patterns, which each job would otherwise do again.
with tempfile.TemporaryDirectory() as _folder:
    gpt().save_pretrained(_folder)
