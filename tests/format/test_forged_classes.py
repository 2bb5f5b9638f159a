"""A checkpoint names the classes of helper objects. No name that it gives may get code run or imported."""

import contextlib
import dataclasses
import enum
import shutil
import sys
import types

import msgpack
import pytest
import torch

import casckpt
from tests.helpers import forgery
from tests.helpers.resuming import resume, save

pytestmark = pytest.mark.usefixtures("without_syncing")

calls = []


def note(*arguments, **options):
    calls.append(arguments)


class Helper:
    """The class that an honest checkpoint names."""


class Owner(torch.optim.Optimizer):
    def __init__(self):
        super().__init__([torch.zeros(1)], {})

    @property
    def moments(self):
        return self.state[self.param_groups[0]["params"][0]]


class WithConstructor:
    __init__ = __setattr__ = note
    command = property(note, note)


@dataclasses.dataclass
class Record:
    command: str
    __post_init__ = note


class Guessing(enum.Enum):
    ONE = 1

    @classmethod
    def _missing_(cls, value):
        note()


class Wrapper(torch.Tensor):
    __new__ = __tensor_unflatten__ = __tensor_flatten__ = __torch_dispatch__ = __del__ = note


HOOKS = ["__new__", "__del__", "__setstate__", "__reduce_ex__", "__deepcopy__", "__getattr__", "__iter__", "__call__"]
globals().update({f"With{hook}": type(f"With{hook}", (), {hook: note, "__module__": __name__}) for hook in HOOKS})

lazy = types.ModuleType(f"{__name__}.lazy")
lazy.__getattr__ = note

OWN = ["note", "WithConstructor", "Record", "Guessing", "Wrapper", "lazy.Anything", *(f"With{hook}" for hook in HOOKS)]
NAMES = [
    *(f"{__name__}:{name}" for name in OWN),
    *("builtins:print", "subprocess:Popen", "tempfile:TemporaryDirectory", "functools:partial", "this:d"),
    *(f"{__name__}:torch.nn.Linear", f"{__name__}:Helper.__class__", f"{__name__}:", ""),
]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A store with an optimizer that has a helper."""
    owner, folder = Owner(), tmp_path_factory.mktemp("original")
    owner.moments["helper"] = Helper()
    vars(owner.moments["helper"]).update(command="text", inner=torch.ones(1))
    save(folder, {"optimizer": owner})
    return folder


def forge(original, folder, kind, name):
    """Copies the store, and changes the helper's kind and class."""
    shutil.copytree(original, folder, dirs_exist_ok=True)
    record, body = forgery.read_manifest(folder)
    meta = [4, "class", name, "shape", [1, 1], "strides", [1, 1], "dtype", "float32", "requires_grad", False]

    def changed(node):
        if not isinstance(node, list):
            return node
        if node[:2] == [8, "instance"]:
            return [8, kind, 2 if kind == "enum" else node[2], meta]
        return list(map(changed, node))

    assert changed(body["tree"]) != body["tree"]
    body["tree"] = changed(body["tree"])
    forgery.replace_manifest(folder, forgery.seal(b"r", msgpack.packb(record)), forgery.seal(b"B", msgpack.packb(body)))


def test_the_forgery_is_one_that_resumes_if_its_name_is_honest(original, tmp_path):
    forge(original, tmp_path, "instance", f"{__name__}:Helper")
    helper = resume(tmp_path, {"optimizer": Owner()})["optimizer"].moments["helper"]
    assert (type(helper), helper.command) == (Helper, "text")


def test_a_class_that_is_not_loaded_is_named(original, tmp_path):
    forge(original, tmp_path, "instance", "elsewhere:Helper")
    with pytest.raises(casckpt.CasckptError, match=r"elsewhere:Helper.*imported already"):
        resume(tmp_path, {"optimizer": Owner()})
    with pytest.warns(casckpt.CasckptWarning, match=r"elsewhere:Helper.*as a dict"):
        assert casckpt.Store(tmp_path).load()["optimizer"]["state"][0]["helper"]["command"] == "text"


@pytest.mark.filterwarnings("ignore:.*is loaded as a dict of its fields")
@pytest.mark.parametrize("name", NAMES)
def test_no_name_gets_code_run(original, tmp_path, name):
    for kind in ("instance", "fields", "enum", "torch.subclass"):
        forge(original, tmp_path / kind, kind, name)
        owner, made = Owner(), []
        calls.clear()
        with contextlib.suppress(casckpt.CasckptError):
            made.append(casckpt.Store(tmp_path / kind).load()["optimizer"]["state"][0]["helper"])
        with contextlib.suppress(casckpt.CasckptError):
            made.append(resume(tmp_path / kind, {"optimizer": owner})["optimizer"].moments["helper"])
        # An instance may be allocated and given its fields, but only of a plain class from the owner's package.
        assert set(map(type, made)) <= {dict, int, WithConstructor, Record}
        del owner, made
        assert not calls and "this" not in sys.modules
