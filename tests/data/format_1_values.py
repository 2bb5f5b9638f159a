"""What the store in format-1/ holds. It rests on SHAKE-128 and integer arithmetic alone, and must never change."""

import collections
import enum
import hashlib
import pathlib
import random
import struct

import jax
import ml_dtypes
import numpy as np
import torch
from flax import nnx

MANTISSAS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}
MANTISSAS |= {"float8_e3m4": 4, "float8_e4m3fn": 3, "float8_e5m2": 2, "float8_e8m0fnu": 0}
DTYPES = [*MANTISSAS, "float8_e4m3", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz", "bool"]
DTYPES += ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "complex64", "complex128"]
CONFIG = {"rate": 0.5, "layers": [2, 3], "name": "é"}
FORK = "Étude 2"

Point = collections.namedtuple("Point", "x y")
Colour = enum.Enum("Colour", {"RED": 1, "BLUE": 2})


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def noise(label, count, dtype):
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(count * np.dtype(dtype).itemsize), dtype).copy()


def drifting(name, context, moved):
    """Floats whose change suits that delta context. One in 17 changes wildly."""
    width, mantissa = dtype_of(name).itemsize, MANTISSAS[name]
    words, wild = noise(f"{name} {context}", 2048, f"u{width}").astype(np.uint64).reshape(2, 1024)
    words = words & ~np.uint64(30 << mantissa) | np.uint64(4 << mantissa)
    if moved:
        odd = words >> np.uint64(mantissa) & np.uint64(1)
        distance = [np.uint64(1), np.uint64(4) >> odd, np.uint64([0, 0, 1, 2**64 - 1])[wild % np.uint64(4)]][context]
        words += (distance << np.uint64(32)) + wild % np.uint64(9) if width == 8 else distance
        words[::17] = wild[::17]
    return words.astype(f"u{width}").view(dtype_of(name))


def moments(exact):
    """Values that bfloat16 holds, or with `exact` a little more, which rounding takes off."""
    words = noise("moments", 600, "u4") & np.uint32(0x81FF0000) | np.uint32(0x3C000000)
    return (words + np.uint32(0x1234 * exact)).view("f4")


def state(step):
    """It loads as it is. Step 10 has the bases, and all later steps the deltas."""
    tied = noise("tied", 100, "i2")
    return {
        "step": step,
        "drifting": {
            name: [drifting(name, context, step > 10) for context in range(3 if mantissa < 11 else 2)]
            for name, mantissa in MANTISSAS.items()
        },
        "dtypes": {name: noise(name, 96, "u1").view(dtype_of(name)) for name in DTYPES if name != "bool"},
        "bool": noise("bool", 96, "u1") > 99,
        "two chunks": (np.arange(600_000, dtype="i4") % 97).reshape(3, -1),
        "coded planes": moments(exact=False),
        "inline": [noise("inline", 64, "u1").reshape(2, 4, 8), np.array(7, "i2"), np.zeros((0, 4), "f4"), np.int8(-3)],
        "tied": [tied, tied, tied.copy()],
        "scalars": [None, True, -1, 2**64 - 1, 2**64, -(2**200), -0.0, float("inf"), 1 - 2j, "重み \udc80", b"\0\xff"],
        "keys": {0: (), "0": [], None: {1}, 2.5: frozenset({2}), (1, "x"): {}, b"0": bytes(range(256)) * 17},
        "containers": [
            collections.OrderedDict(b=1, a=2),
            collections.Counter("abca"),
            collections.defaultdict(list, a=[1]),
            collections.deque([1, 2], maxlen=3),
            bytearray(b"ab"),
            range(1, 9, 2),
            np.dtype("float16"),
        ],
    }


def twister(n):
    return tuple(range(n, n + 624))


class Counting:
    def __init__(self, n):
        self.n = n

    def state_dict(self):
        return {"n": self.n}

    def load_state_dict(self, state):
        self.n = state["n"]


class Loader(Counting, torch.utils.data.DataLoader):
    pass


class Scheduler(Counting, torch.optim.lr_scheduler.LRScheduler):
    def state_dict(self):
        return {"n": self.n, "curve": lambda step: step}


class Flax(nnx.Module):
    def __init__(self, n):
        self.weight = nnx.Param(jax.numpy.full(3, n, "float32"))


def objects(n):
    """What needs a framework or a template. 2 was saved; any other `n` gives a template that differs throughout."""
    dense = torch.tensor([[0.0, n], [2.0 * n, 0.0]])
    module = torch.nn.Linear(2, 2, bias=False)
    module.weight.data = dense.clone()
    optimizer = torch.optim.SGD(module.parameters(), lr=n / 8, momentum=0.5)
    optimizer.state[module.weight]["momentum_buffer"] = dense + 1
    python, legacy, generator = random.Random(), np.random.RandomState(), np.random.Generator(np.random.PCG64())
    python.setstate((3, (*twister(n), n), None))
    legacy.set_state(("MT19937", twister(n), n))
    generator.bit_generator.state = generator.bit_generator.state | {"state": {"state": n << 100, "inc": 5}}
    return {
        "module": module,
        "optimizer": optimizer,
        "counting": [Counting(n), Loader(n), Scheduler(n)],
        "generators": [python, legacy, generator, torch.Generator().manual_seed(n)],
        "nnx": Flax(n),
        "values": {
            "standard": [Point(n, 0), Colour(n), pathlib.PurePosixPath(f"a/{n}")],
            "torch": [dense.bfloat16(), torch.nn.Parameter(dense + 2), dense.to_sparse(), torch.Size([n])],
            "quantized": [torch.quantize_per_tensor(dense, 0.5, n, torch.quint8)],
            "names": [(torch.int8, torch.half)[n - 1], torch.device("cuda", n), torch.per_tensor_affine],
            "jax": [jax.numpy.full(2, n, "int32"), jax.numpy.asarray(n / 2), jax.tree_util.Partial(abs, n)],
            "key": jax.random.wrap_key_data(np.uint32([0, n]), impl="threefry2x32"),
        },
    }


def sharded():
    return noise("sharded", 120, "i4").reshape(10, 12)


def files():
    """By path. Those that end in .sh are executable, and None is an empty folder."""
    header = b'{"w":{"dtype":"F32","shape":[600],"data_offsets":[0,2400]}}'
    model = struct.pack("<Q", len(header)) + header + moments(exact=True).tobytes()
    return {"model.safetensors": model, "é b/run.sh": b"echo\n" * 40, "nothing": b"", "empty": None}
