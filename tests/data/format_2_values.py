"""What the stores in format-2/ hold. It rests on SHAKE-128 and integer arithmetic alone, and must never change.

The stores name the classes here, so those have to keep their names, and this module its own.
"""

import argparse
import collections
import dataclasses
import enum
import hashlib
import sys
import types

import ml_dtypes
import numpy as np
import torch

MANTISSAS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}
MANTISSAS |= {"float8_e3m4": 4, "float8_e4m3fn": 3, "float8_e5m2": 2, "float8_e8m0fnu": 0}
CHAIN_STEPS = range(1, 7)
DEEP_STEPS = [1, *range(5, 34)]
ADAPTER = {"peft_type": "LORA", "r": 2}
MANY = range(1024)

Point = collections.namedtuple("Point", "x y")
Colour = enum.Enum("Colour", {"RED": 1, "BLUE": 2})


@dataclasses.dataclass
class Sample:
    number: int
    extra: object = None


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def noise(label, count, dtype):
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(count * np.dtype(dtype).itemsize), dtype).copy()


def finite_words(label, count):
    """The bits of float32 values that are far from inf and NaN."""
    return noise(label, count, "u4") & np.uint32(0xBF7FFFFF)


def sparsely_changed(name, step):
    """Each step's change suits another way to store the listed elements."""
    width, mantissa = dtype_of(name).itemsize, MANTISSAS[name]
    words = noise(name, 4096 // width, f"u{width}").astype(np.uint64) & ~np.uint64(30 << mantissa)
    words |= np.uint64(4 << mantissa)
    for changed in [words[2::7], words[3:400:300], words[4::7], words[5:6]][: step - 1]:
        changed ^= np.uint64(1)
    if step == 6:
        odd = words[::5] >> np.uint64(mantissa) & np.uint64(1)
        words[::5] += np.uint64(4) >> odd << np.uint64(32 * (width == 8))
    return words.astype(f"u{width}").view(dtype_of(name))


def stepping(name, step, stride):
    """The low six bits are clear. Every `stride`-th element moves up or down, and one in 97 of those far."""
    words = noise(f"stepping {name} {stride}", 2048, "u2") & np.uint16(0x3BC0) | np.uint16(0x200)
    moved = words[::stride]
    moved[::2] += np.uint16(64 * step)
    moved[1::2] -= np.uint16(64 * step)
    moved[::97] ^= np.uint16(0x8000 * (step % 2))
    return words.view(dtype_of(name))


def chains(step):
    return {
        "sparse": {name: sparsely_changed(name, step) for name in MANTISSAS},
        "stepped": {name: [stepping(name, step, stride) for stride in (1, 9)] for name in ("float16", "bfloat16")},
    }


def deep(step):
    """One element changes in each step, so step 33 ends the longest chain that there may be."""
    words = finite_words("deep", 1024)
    words[:step] ^= np.uint32(1)
    return {"w": words.view("f4")}


def moment(label, shape, step=0, exact=False):
    """Positive, with one bit of mantissa. With `exact` it has the lowest bit too, which rounding takes off."""
    words = noise(label, int(np.prod(shape)), "u4") & np.uint32(0x07C00000) | np.uint32(0x30000000)
    return torch.from_numpy((words + np.uint32((step << 22) + exact)).view("f4").reshape(shape))


def adam(step, exact=False):
    """A state dict with moments in float32 and bfloat16, beside a master weight that has to stay exact."""
    moments = {
        "exp_avg": -moment("first", [600], step, exact),
        "exp_avg_sq": moment("second", [32, 32], step, exact),
        "max_exp_avg_sq": moment("largest", [40], step).bfloat16(),
        "master": moment("master", [40], step, exact=True),
    }
    return {"state": {0: moments}, "param_groups": [{"betas": (0.5, 0.75), "params": [0]}]}


def in_a_file(step, exact=False):
    tied, buffer = moment("tied", [20], exact=True), moment("buffer", [30], exact=True)
    return {"optimizer": adam(step, exact), "tied": [tied, tied], "views": [buffer[:20], buffer[10::2]]}


def flawed(step):
    """Step 1 makes all its flaws usual. From step 3 on, the weights have NaN."""

    def with_bits(label, bits):
        words = finite_words(label, 40)
        words[7] = bits
        return words.view("f4")

    return {
        "model": {"w": with_bits("w", 0x7FC00000 if step >= 3 else step), "empty": np.zeros((0, 2), "f4")},
        "table": with_bits("table", 0x7F800000),
        "scratch": with_bits("scratch", 0x7FC00000)[:8],
        "mask": np.uint32([0, 0xFF800000] * 20).view("f4"),
    }


def packed():
    """Every type of container that can be packed, and every kind of column."""
    arrays = [noise(f"picked {number}", 6, "i2").reshape(2, 3) for number in range(5)]
    return {
        "scalars": [[None, True, -n, n / 4, "重み \udc80", b"\0\xff", 2**64 - 1][n % 7] for n in MANY],
        "numbers": tuple(np.float32(n % 13) for n in MANY),
        "set": set(MANY),
        "frozenset": frozenset(range(1, 1025)),
        "dict": {-n: (n % 3, "x") for n in MANY},
        "rows": [{"b": [n % 5, None], "a": n % 2} for n in MANY],
        "runs": [([n % 3] * (n % 4), (0.5,) * (n % 3), {}) for n in MANY],
        "mixed": [[n % 9, {"a": 1}, {"b": np.int8(2)}, (3, 4)][n % 4] for n in MANY],
        "picked": [(arrays[n % 5], arrays[(n + 1) % 5]) for n in MANY],
        "records": [(Point(n % 3, 1), Sample(n % 7)) for n in MANY],
        "deque": collections.deque(MANY, maxlen=2000),
    }


@dataclasses.dataclass(eq=False)
class Settings:
    rate: float
    curve: object


class Projector:
    """A helper, like GaLore's."""

    def __init__(self, n):
        self.rank, self.matrix = n, torch.full((2,), n / 4)


class Cursor:
    def __init__(self, n):
        self.n = n

    def __getstate__(self):
        return (self.n,)

    def __setstate__(self, state):
        (self.n,) = state


class Ticket:
    def __init__(self, n):
        self.n = n


class Scaled(torch.Tensor):
    """A tensor subclass, like torchao's 8-bit moments."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @staticmethod
    def __tensor_unflatten__(inner, scale, *_):
        return Scaled(inner["codes"], scale)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        inner = [each.codes if isinstance(each, Scaled) else each for each in args]
        return Scaled(function(*inner, **(kwargs or {})), args[0].scale)


class Optimizer(torch.optim.Optimizer):
    """Its package is where the classes of its helpers are looked for."""

    def __init__(self, parameters, n):
        super().__init__(parameters, {"lr": n / 8, "betas": (0.5, 0.75)})


class Holder:
    def __init__(self, **held):
        self.held = held

    def state_dict(self):
        return self.held

    def load_state_dict(self, state):
        self.held = state


def codes(label, n):
    return torch.from_numpy(noise(f"{label} {n}", 80, "i1").reshape(4, 20))


def objects(n):
    """What needs torch or a class. 2 was saved; 1 gives a template that differs throughout, as a fresh program's."""
    dense = torch.arange(6.0).reshape(2, 3) * n
    module = torch.nn.Linear(2, 3, bias=False)
    weight = module.weight = torch.nn.Parameter(dense.clone().t())
    for name in "default", "lora_A", "layer":
        module = torch.nn.ModuleDict({name: module})
    module.peft_config = {"default": types.SimpleNamespace(to_dict=lambda: ADAPTER)}
    optimizer, helper = Optimizer([weight], n), Projector(n)
    moments = {"buffer": (dense + 1).t(), "helper": helper, "again": helper, "low": Scaled(codes("low", n), 0.5)}
    made_later = {
        "records": [Point(n, 0), Sample(n, "x"), Colour(n)],
        "layouts": [np.asfortranarray(noise("fortran", 40, "i2").reshape(5, 8)), (dense + 2).t()],
        "from a device": dense + 3,
    }
    if n == 2:
        optimizer.state[weight] = moments
    return {
        "module": module,
        "optimizer": optimizer,
        "holder": Holder(cursor=Cursor(n), tickets=[Ticket(each % 3 + n) for each in MANY]),
        "subclass": Scaled(codes("subclass", n), n / 4),
        "settings": Settings(n / 2, abs),
        "namespace": argparse.Namespace(n=n),
    } | (made_later if n == 2 else dict.fromkeys(made_later))


def flax_optimizer(n):
    """Like an `nnx.Optimizer`, whose own layout differs between the versions of flax."""
    import jax
    from flax import nnx

    class Tuner(nnx.Module):
        def __init__(self):
            state = (Point(*(nnx.Variable(jax.numpy.full(3, n + at, "float32")) for at in range(2))),)
            self.opt_state = nnx.data(state) if hasattr(nnx, "data") else state

    return Tuner()


class Partition(Holder):
    """Like a ZeRO optimizer. It is taken for one after `pass_for_deepspeed`."""

    dp_process_group = None

    def load_state_dict(self, state_dict_list, load_from_fp32_weights):
        self.held = state_dict_list[torch.distributed.get_rank()]

    load_state_dict.__module__ = "deepspeed.stand_in"


def pass_for_deepspeed():
    """Only for a rank's own process."""
    sys.modules["deepspeed"] = types.SimpleNamespace(DeepSpeedEngine=type("DeepSpeedEngine", (), {}))


def sharded(step):
    """The second rank's half has an inf."""
    words = finite_words("sharded", 1200)
    words[::50] += np.uint32(step)
    words[-1] = 0x7F800000
    return torch.from_numpy(words.view("f4").reshape(8, 150))


def own_file(rank, step):
    return noise(f"file {rank} {step}", 100, "u1").tobytes()


def on_a_node(rank, step, exact=False):
    """One of two ranks' states. Steps 1 and 2 were saved, and 0 gives a template."""
    from tests.helpers.dtensors import DTensor, Shard

    mesh = torch.distributed.init_device_mesh("cpu", (2,))

    def joined(local):
        return DTensor.from_local(local, mesh, [Shard(0)], run_check=False)

    weight = torch.nn.Parameter(joined(sharded(step).chunk(2)[rank]))
    optimizer = Optimizer([weight], step)
    if step:
        optimizer.state[weight] = {
            "exp_avg_sq": joined(moment("sharded moment", [8, 150], step, exact).chunk(2)[rank]),
            "low": joined(Scaled(torch.full((4, 150), 10 * rank + step, dtype=torch.int8), 0.5)),
        }
    replica = torch.nn.Linear(20, 4, bias=False)
    replica.weight.data = codes("replica", step).float()
    replicated_optimizer = Optimizer(replica.parameters(), step)
    return {
        "weight": weight,
        "optimizer": optimizer,
        "subclass": joined(Scaled(codes(f"rank {rank}", step), 0.25)),
        "replica": replica,
        "replicated optimizer": replicated_optimizer,
        "partition": Partition(flat=codes(f"partition {rank}", step)),
    }
