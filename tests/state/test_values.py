"""What can be saved, and how it comes back."""

import argparse
import collections
import dataclasses
import enum
import pathlib
import random
import struct
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch

import casckpt
from casckpt._format.contents import Blob, Tensor, Typed
from casckpt._state import build
from tests.helpers.runs import size_of
from tests.helpers.versions import version_of

Point = collections.namedtuple("Point", "x y")
TOKEN = "hf_" + "a1B2" * 9


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float
    colour: Colour
    folder: pathlib.Path


both_ways = pytest.mark.parametrize("run", [True, False], ids=["staged", "streamed"], indirect=True)


@pytest.fixture
def run(tmp_path, request):
    with casckpt.Run(tmp_path, background=getattr(request, "param", True)) as run:
        yield run


def through(run, state):
    run.save(1, state)
    run.wait()
    return run.load()


def bits(tensor):
    return tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("convert", [torch.from_numpy, np.asarray])
@both_ways
def test_equal_tensors_are_stored_once_and_only_ties_load_tied(run, tmp_path, convert):
    values = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)
    tied = convert(values)
    loaded = through(run, {"a": tied, "b": tied, "c": convert(values.copy())})
    assert size_of(tmp_path) < 1.05 * values.nbytes
    assert loaded["a"] is loaded["b"]
    loaded["a"][:] = 0
    assert np.array_equal(loaded["c"], values)


def test_weights_tied_in_a_module_load_tied(run):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5))
    model[1].weight = model[0].weight
    loaded = through(run, {"model": model})["model"]
    assert loaded["0.weight"] is loaded["1.weight"]


@both_ways
def test_a_slice_costs_only_its_values(run, tmp_path):
    whole = torch.rand(10**6)
    loaded = through(run, {"slice": whole[5:8]})["slice"]
    assert torch.equal(loaded, whole[5:8])
    assert loaded.untyped_storage().nbytes() == 12
    assert size_of(tmp_path) < 50_000


@both_ways
def test_layout_never_changes_a_value(run):
    # Over a chunk, with rows that do not divide it.
    grid = np.random.default_rng(0).random((7, 331, 301), np.float32)
    arrays = {
        "transposed": grid.transpose(2, 0, 1),
        "fortran": np.asfortranarray(grid),
        "backwards": grid[::-1, :, ::-2],
        "broadcast": np.broadcast_to(grid[0, 0], (3, 5, 301)),
        "big-endian": grid.astype(">f4"),
        "big-endian scalar": np.array(7, ">i8"),
    }
    tensor = torch.from_numpy(grid)
    numbers = torch.complex(tensor[0], tensor[1])
    tensors = {
        "permuted": tensor.permute(2, 0, 1),
        "narrow": tensor.bfloat16()[:, 3:9, ::3],
        "expanded": tensor[0, 0].expand(4, 301),
        "conjugate": numbers.conj(),
        "negative": numbers.conj().imag,
        "square": tensor[0, :301],
        "square, transposed": tensor[0, :301].t(),
    }
    loaded = through(run, arrays | tensors)
    for name, array in arrays.items():
        assert np.array_equal(loaded[name], array), name
    for name, tensor in tensors.items():
        assert torch.equal(loaded[name], tensor), name


@both_ways
def test_scalar_and_empty_shapes(run):
    state = [make(shape) for make in (torch.ones, np.ones) for shape in ((), (0, 4), (3, 0), (1,))]
    for loaded, saved in zip(through(run, {"all": state})["all"], state, strict=True):
        assert (type(loaded), loaded.shape, loaded.tolist()) == (type(saved), saved.shape, saved.tolist())


@both_ways
def test_every_bit_pattern_survives_alone_and_after_a_similar_step(run):
    narrow = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"]
    wide = ["float32", "float64", "complex64", "complex128", "uint16", "uint32", "uint64", "int8", "int64"]
    # Every 16-bit pattern in every place of a wider element: NaN payloads, -0.0 and denormals among them.
    patterns = np.arange(1 << 16, dtype=np.uint16)
    first = np.concatenate([patterns, np.repeat(patterns, 4), (patterns.astype(np.uint64) << 48).view(np.uint16)])
    second = first.copy()
    second[::97] += 1
    for step, raw in enumerate([first, second], 1):
        state = {"bool": torch.from_numpy(raw % 3 == 0)}
        for name in narrow + wide:
            state[f"numpy {name}"] = raw.view(getattr(ml_dtypes, name, name))
            if name != "float8_e8m0fnu" or version_of("torch") >= (2, 7):
                state[f"torch {name}"] = torch.from_numpy(raw).view(getattr(torch, name))
        run.save(step, state)
        run.wait()
        for name, loaded in run.load(step).items():
            as_bytes = bits if torch.is_tensor(loaded) else np.ndarray.tobytes
            assert loaded.dtype == state[name].dtype, name
            assert as_bytes(loaded) == as_bytes(state[name]), name


def test_keys_and_plain_values_keep_their_types(run):
    state = {
        "keys": {0: "a", "0": "b", None: 1, 2.5: 2, (1, ("x",)): 3, b"0": 4, True: 5, "größe 重み": 6},
        "a.b": 1,
        "a": {"b": 2},
        "values": [
            (),
            (1, [2]),
            {1},
            frozenset({(1, 2)}),
            b"\0\xff",
            None,
            True,
            1,
            1.0,
            -0.0,
            2j,
            "",
            -(2**200),
        ],
        "scalars": [np.float32(1.5), np.float64(2), np.int8(-3), np.True_, ml_dtypes.bfloat16(4)],
        "containers": [
            collections.OrderedDict(b=1, a=2),
            collections.Counter("abca"),
            collections.defaultdict(list, a=[1]),
            collections.deque([1, 2], maxlen=3),
            bytearray(b"ab"),
            range(1, 9, 2),
        ],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1), np.dtype("float16")],
    }
    loaded = through(run, state)
    assert repr(loaded) == repr(state)
    assert list(map(type, loaded["scalars"])) == list(map(type, state["scalars"]))


def test_a_python_nan_keeps_its_payload(run):
    raw = bytes.fromhex("010203000000f8ff")
    assert struct.pack("<d", through(run, {"nan": struct.unpack("<d", raw)[0]})["nan"]) == raw


@both_ways
def test_long_bytes_are_stored_once(run, tmp_path):
    state = {"bytes": random.Random(0).randbytes(300_000)}
    state["mutable"] = bytearray(state["bytes"])
    assert repr(through(run, state)) == repr(state)
    run.save(2, state)
    run.wait()
    assert size_of(tmp_path) < 350_000


def test_other_types_load_plain_and_resume_as_the_template(run):
    def make(rate, colour, name):
        return {
            "point": Point(rate, np.full(2, rate)),
            "settings": Settings(rate, colour, pathlib.Path(name)),
            "arguments": argparse.Namespace(rate=rate),
            "by colour": {Colour.RED: rate},
            "sums": collections.defaultdict(lambda: 7, {name: rate}),
        }

    saved = make(0.5, Colour.BLUE, "é b")
    loaded = through(run, saved)
    assert loaded["settings"] == {"rate": 0.5, "colour": "blue", "folder": "é b"}
    assert (loaded["point"]["x"], loaded["arguments"], loaded["by colour"]) == (
        0.5,
        {"rate": 0.5},
        {"red": 0.5},
    )
    state = make(0.0, Colour.RED, "other")
    run.resume(state)
    assert state.pop("sums") == saved.pop("sums")
    assert repr(state) == repr(saved)


@both_ways
def test_parameters_sparse_and_quantized_tensors(run):
    dense = torch.tensor([[0.0, 1.5], [2.0, 0.0]])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*(quantiz|sparse|TypedStorage)")
        state = {
            "parameter": torch.nn.Parameter(dense),
            "frozen": torch.nn.Parameter(dense + 1, requires_grad=False),
            "coalesced": dense.to_sparse(),
            "repeated": torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,)),
            "rows": dense.to_sparse_csr(),
            "quantized": torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8),
            "channels": torch.quantize_per_channel(
                dense, torch.tensor([0.1, 0.5]), torch.tensor([0, 1]), 0, torch.qint8
            ),
        }
        assert repr(through(run, state)) == repr(state)
        ones = torch.ones(2, 2)
        own = {
            "coalesced": ones.to_sparse(),
            "rows": ones.to_sparse_csr(),
            "quantized": torch.quantize_per_tensor(ones, 0.5, 0, torch.quint8),
            "channels": torch.quantize_per_channel(ones, torch.ones(2), torch.tensor([2, 2]), 0, torch.qint8),
        }
        run.resume(dict(own))
        assert repr(own) == repr({name: state[name] for name in own})


@both_ways
def test_saved_tensors_can_still_be_resized(run):
    tensor = torch.ones(100)
    through(run, {"tensor": tensor})
    assert tensor.resize_(10_000)[:100].sum() == 100


def test_generator_states_give_the_same_next_draw(run):
    python, numpy = random.Random(1), np.random.default_rng(0)
    loaded = through(run, {"python": python.getstate(), "numpy": numpy.bit_generator.state})
    other_python, other_numpy = random.Random(), np.random.default_rng()
    other_python.setstate(loaded["python"])
    other_numpy.bit_generator.state = loaded["numpy"]
    assert (other_python.random(), other_numpy.random()) == (python.random(), numpy.random())


def test_a_config_is_saved_as_plain_data(tmp_path):
    class Described:
        def to_dict(self):
            return {"layers": np.int64(2), "dtype": torch.bfloat16, "betas": np.array([0.5, 0.25])}

    def config():
        return argparse.Namespace(settings=Settings(0.1, Colour.RED, pathlib.Path("a")), model=Described())

    with casckpt.Run(tmp_path, config=config()) as run:
        run.save(1, {"n": 1})
    plain = {
        "settings": {"rate": 0.1, "colour": "red", "folder": "a"},
        "model": {"layers": 2, "dtype": "bfloat16", "betas": [0.5, 0.25]},
    }
    for same in (config(), plain):
        with casckpt.Run(tmp_path, config=same) as run:
            assert run.resume({"n": 0}) == 1


def cycle():
    items = []
    items.append(items)
    return items


def nested(depth, wrap=lambda inner: [inner]):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (object, "state_dict"),
        (lambda: print, "state_dict"),
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (lambda: torch.nn.LazyLinear(2), "Run the module"),
        (cycle, "cycle"),
        (lambda: nested(100_000), "nested"),
        (lambda: nested(60, lambda inner: collections.OrderedDict(a=inner)), "nested"),
        (lambda: {nested(500, lambda inner: (inner,)): 1}, "nested"),
        (lambda: np.array([{}]), "tolist"),
        (lambda: np.ma.array([1], mask=[True]), "mask"),
        (lambda: {object(): 1}, "key"),
        (lambda: {Colour.RED: 1, "red": 2}, "Rename"),
        (TOKEN.encode, "token"),
        (lambda: TOKEN, "token"),
    ],
)
def test_what_is_not_data_is_refused_by_its_path(tmp_path, make, advice):
    with casckpt.Run(tmp_path) as run:
        with pytest.raises(casckpt.CasckptError, match=rf"state\['extra'\]\[1\].*{advice}"):
            run.save(1, {"fine": torch.ones(2), "extra": [0, make()]})
        assert run.steps() == []


def test_the_deepest_state_allowed_loads_and_resumes(run):
    state = {"lists": nested(98), "tuples": nested(49, lambda inner: Point(inner, 0))}
    assert through(run, state)["lists"] == state["lists"]
    resumed = dict(state)
    run.resume(resumed)
    assert resumed == state


class InlineOnly:
    def fill(self, jobs):
        for blob, out in jobs:
            out[:] = blob.stored


def inline(values, kind="torch", **meta):
    array = np.array(values)
    return Tensor.whole(kind, array.shape, Blob("", array.dtype.name, array.nbytes, stored=array.tobytes()), meta)


OUTSIDE = {"indices": inline([[99]]), "values": inline([1.0]), "shape": (2,)}


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (Typed("os.system", "true"), "unknown kind"),
        (inline([1], kind="pickle"), "unknown kind"),
        (inline([1], requires_grad=True), "malformed"),
        (Typed("torch.dtype", "load"), "malformed"),
        (Typed("numpy.dtype", "object"), "malformed"),
        (Typed("bytearray", 2**60), "malformed"),
        (Typed("deque", [], "many"), "malformed"),
        (Typed("OrderedDict", {}, 5), "malformed"),
        (Typed("torch.sparse", OUTSIDE | {"layout": "sparse_coo", "coalesced": False}), "malformed"),
        (Tensor("uint8", (4,), "numpy", []), "cover"),
        (Tensor.whole("numpy", (2**55,), Blob("", "uint8", 2**55, stored=b"")), "free memory"),
    ],
)
def test_a_tree_that_no_save_writes_is_an_error(tree, message):
    with pytest.raises(casckpt.CasckptError, match=message):
        build({"entry": tree}, InlineOnly())
