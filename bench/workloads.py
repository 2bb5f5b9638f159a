"""Real training runs whose checkpoints the benchmarks save, trained once and cached outside git.

`python -m bench.workloads [RUN...]` trains them ahead of time.
"""

import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "casckpt-bench"
PRETRAINED = "distilbert/distilgpt2"
BATCH_SHAPE = (2, 96)
CORPUS_CHARACTERS = 2_000_000

# {"model": {name: weight}, "exp_avg": {name: moment}, "exp_avg_sq": {name: moment}}
State = dict[str, dict[str, torch.Tensor]]
MOMENTS = ("exp_avg", "exp_avg_sq")
Tokenize = Callable[[str], list[int]]


def _standard_library_source() -> str:
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(path.read_text("utf-8") for path in paths)


class Training:
    """A causal language model learning Python source with AdamW."""

    def __init__(self, model: torch.nn.Module, tokenize: Tokenize, lr: float) -> None:
        self.model = model.train()
        self.sampler = torch.Generator().manual_seed(0)
        self._tokenize, self._lr = tokenize, lr
        self._tokens = torch.tensor(tokenize(_standard_library_source()[:CORPUS_CHARACTERS]))
        self.reset_optimizer()

    def reset_optimizer(self, fused: bool | None = None) -> None:
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=self._lr, weight_decay=0.01, fused=fused)

    def go_on_from(self, recorded: State, step: int, fused: bool | None = None) -> None:
        self.reset_optimizer(fused)
        for name, weight in self.model.named_parameters():
            weight.detach().copy_(recorded["model"][name])
            moments = {moment: recorded[moment][name] for moment in MOMENTS}
            self.optimizer.state[weight] = {"step": torch.tensor(float(step)), **moments}

    def held_out_batch(self, rows: int, length: int) -> torch.Tensor:
        """Evenly spaced passages of the source that training never sees."""
        text = _standard_library_source()[CORPUS_CHARACTERS:]
        starts = (row * (len(text) // rows) for row in range(rows))
        return torch.tensor([self._tokenize(text[start : start + 32 * length])[:length] for start in starts])

    def step(self, batch_shape: tuple[int, int] = BATCH_SHAPE) -> float:
        rows, length = batch_shape
        starts = torch.randint(len(self._tokens) - length, (rows,), generator=self.sampler)
        batch = torch.stack([self._tokens[start : start + length] for start in starts])
        loss = self.model(input_ids=batch, labels=batch).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def state(self) -> State:
        """The live tensors, not copies. Tied weights appear once."""
        weights = dict(self.model.named_parameters())
        state = {"model": {name: weight.detach() for name, weight in weights.items()}}
        for moment in MOMENTS:
            state[moment] = {
                name: self.optimizer.state[weight][moment] for name, weight in weights.items() if weight.requires_grad
            }
        return state


def _pretrained() -> tuple[torch.nn.Module, Tokenize]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
    model = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    return model, lambda text: tokenizer(text, verbose=False).input_ids


def start_reference() -> Training:
    return Training(*_pretrained(), lr=2e-5)


def start_lora() -> Training:
    from peft import LoraConfig, get_peft_model

    model, tokenize = _pretrained()
    adapters = LoraConfig(r=16, lora_alpha=32, target_modules=["c_attn"], fan_in_fan_out=True)
    return Training(get_peft_model(model, adapters), tokenize, lr=2e-4)


def start_scratch() -> Training:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    # Bytes as tokens: with GPT-2's vocabulary, the embedding would be most of so small a model.
    config = GPT2Config(
        vocab_size=256,
        n_positions=BATCH_SHAPE[1],
        n_embd=384,
        n_layer=6,
        n_head=6,
        bos_token_id=0,
        eos_token_id=0,
    )
    return Training(GPT2LMHeadModel(config), lambda text: list(text.encode()), lr=6e-4)


@dataclass(frozen=True)
class Recording:
    """The states of one training run at chosen steps, as safetensors files in the cache."""

    name: str
    start: Callable[[], Training]
    steps: tuple[int, ...]
    weight_steps: tuple[int, ...] = ()
    """Further steps, of which only the weights are kept."""

    def path(self, step: int) -> Path:
        return CACHE / self.name / f"step-{step}.safetensors"

    def ensure(self) -> None:
        if all(self.path(step).exists() for step in (*self.steps, *self.weight_steps)):
            return
        (CACHE / self.name).mkdir(parents=True, exist_ok=True)
        training = self.start()
        for step in range(1, self.steps[-1] + 1):
            loss = training.step()
            if step in (*self.steps, *self.weight_steps):
                state, partial = training.state(), self.path(step).with_suffix(".partial")
                save_file(dict(flatten(state if step in self.steps else {"model": state["model"]})), partial)
                partial.replace(self.path(step))
                print(f"{self.name}: step {step} of {self.steps[-1]}, loss {loss:.3f}", file=sys.stderr)


REFERENCE = Recording("reference", start_reference, (60, 61, *range(70, 161, 10)), tuple(range(62, 80)))
LORA = Recording("lora", start_lora, (10, 20))
SCRATCH = Recording("scratch", start_scratch, (110,))
RECORDINGS = {recording.name: recording for recording in (REFERENCE, LORA, SCRATCH)}


@dataclass(frozen=True)
class Workload:
    """What a user saves of a recording."""

    name: str
    recording: Recording
    parts: tuple[str, ...] = ("model", *MOMENTS)
    dtype: torch.dtype = torch.float32
    shrink: int = 1  # Keeps the first 1/shrink of each tensor's rows, for quick runs.

    @property
    def steps(self) -> list[int]:
        """The recorded steps that are ten apart."""
        return [step for step in self.recording.steps if step % 10 == 0]

    def load(self, step: int) -> State:
        """The state in memory of its own, as in training, and not mapped from the cache."""
        state: State = {part: {} for part in self.parts}
        for part, name, tensor in self._read(step):
            state[part][name] = tensor.to(self.dtype, copy=True)
        return state

    def advance(self, state: State, step: int) -> State:
        """Overwrites `state` in place with that of `step`, as training would."""
        for part, name, tensor in self._read(step):
            state[part][name].copy_(tensor)
        return state

    def _read(self, step: int) -> Iterator[tuple[str, str, torch.Tensor]]:
        if not self.recording.path(step).exists():
            self.recording.ensure()
        with safe_open(self.recording.path(step), "pt") as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                part, name = key.split(".", 1)
                if part in self.parts:
                    tensor = file.get_tensor(key)
                    yield part, name, tensor[: max(1, len(tensor) // self.shrink)]


ADAMW_FP32 = Workload("adamw-fp32", REFERENCE)
WEIGHTS_BF16 = Workload("weights-bf16", REFERENCE, ("model",), torch.bfloat16)
LORA_FP32 = Workload("lora", LORA)
SCRATCH_FP32 = Workload("scratch", SCRATCH)
WORKLOADS = {workload.name: workload for workload in (ADAMW_FP32, WEIGHTS_BF16, LORA_FP32, SCRATCH_FP32)}


def flatten(state: State) -> Iterator[tuple[str, torch.Tensor]]:
    for part, tensors in state.items():
        for name, tensor in tensors.items():
            yield f"{part}.{name}", tensor


def unflatten(tensors: Iterable[tuple[str, torch.Tensor]]) -> State:
    state: State = {}
    for key, tensor in tensors:
        part, name = key.split(".", 1)
        state.setdefault(part, {})[name] = tensor
    return state


def with_optimizer(state: State) -> dict[str, Any]:
    """The same tensors, with the moments laid out as in an optimizer's `state_dict()`, by which they are known."""
    moments = {name: {moment: state[moment][name] for moment in MOMENTS} for name in state[MOMENTS[0]]}
    group = {"betas": (0.9, 0.999), "params": list(moments)}
    return {"model": state["model"], "optimizer": {"state": moments, "param_groups": [group]}}


def without_optimizer(saved: dict[str, Any]) -> State:
    moments = saved["optimizer"]["state"]
    return {"model": saved["model"]} | {moment: {name: moments[name][moment] for name in moments} for moment in MOMENTS}


def plain_bytes(state: State) -> int:
    return sum(tensor.nbytes for _, tensor in flatten(state))


if __name__ == "__main__":
    for name in sys.argv[1:] or RECORDINGS:
        RECORDINGS[name].ensure()
