"""Turns the outline of a pickle into a tree of plain values. An unknown object becomes its attributes."""

import math
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from casckpt._files.formats.layout import LONGEST_NAME, is_shape
from casckpt._files.formats.numpy import dtype_name
from casckpt._files.formats.pickles import MAX_STEPS, Call, Global, Persistent
from casckpt._format.contents import CODE, MAX_DEPTH, LiveBlob, Tensor, Tree, Typed, bare
from casckpt._format.dtypes import ITEM_SIZES

# Shared values are walked once for each path to them, so the walk is paid for in steps, which the file's size limits.
_STEPS_PER_BYTE, _STEPS_PER_TENSOR, _CHARACTERS_PER_STEP = 32, 16, 32
_LONGEST_PATH = 4096
# Keys that hash alike take quadratic time to put in a dict.
_MAX_EQUAL_HASHES = 64
_MODULE_FIELDS = ("_parameters", "_buffers", "_modules")
_NUMPY_CODE = re.compile(r"([biufc])([0-9]{1,2})")
_Pairs = Iterable[tuple[Any, Any]]


def _pairs(node: Call) -> _Pairs:
    match node.args:
        case (Call(pairs=[_, *_] as given),):
            return [*given, *node.pairs]
        case (Call(values=items),):  # Python 2 passes an OrderedDict its items as a list of lists.
            rows = [item.values if type(item) is Call else item for item in items]
            return [*((key, value) for key, value in rows), *node.pairs]
    return node.pairs


def _is_tensor(value: object) -> bool:
    match value:
        case Call(Global(name, module)):
            return name.startswith("_rebuild_") and module.startswith("torch")
    return False


def _joined(name: str, key: object) -> str:
    if len(joined := f"{name}.{key}" if name else str(key)) > LONGEST_NAME:
        raise ValueError("the name is too long")
    return joined


def _length(key: object) -> int:
    """Returns roughly how long a key is as text. Raises `ValueError` unless it is made of plain values."""
    if isinstance(key, str | bytes):
        return 1 + len(key)
    if isinstance(key, int):
        return 1 + key.bit_length() // 3
    if isinstance(key, tuple | frozenset):
        return 1 + sum(map(_length, key))
    if isinstance(key, float | complex | None):
        return 1
    raise ValueError("a key holds an object")


class Interpreter:
    """Turns the outline of a pickle into a tree, in time and memory that are bounded by the size of its file.

    `tensor(name, call)` makes what a call to one of torch's `_rebuild_` functions stands for.
    """

    def __init__(self, tensor: Callable[[str, Call], Tensor], file_size: int) -> None:
        self.classes: set[str] = set()
        self._tensor = tensor
        self._steps_left = min(MAX_STEPS, file_size * _STEPS_PER_BYTE)
        self._above: set[int] = set()
        self._modules_above = 0
        self._arrays: dict[Call, Tensor | None] = {}
        self._encode = cache(str.encode)  # Up to protocol 2, bytes are pickled as text.

    def tree(self, root: object, name: str = "") -> Tree:
        """Returns the tree for an outline. Raises `ValueError` for a pickle that no library would write."""
        try:
            return self._value(root, name)
        except (TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ValueError("a malformed value") from error

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise ValueError("too many values")

    def _value(self, value: Any, name: str) -> Any:
        self._spend(1 + (len(name) + len(self._above)) // _CHARACTERS_PER_STEP)
        if len(self._above) > MAX_DEPTH or type(value) is Persistent:
            raise ValueError("nested too deeply, or a storage outside a tensor")
        if type(value) is Global:
            is_dtype = value.module == "torch" and value.name in ITEM_SIZES
            return Typed("torch.dtype", value.name) if is_dtype else Typed(CODE, None)
        if type(value) not in (tuple, Call):
            return value
        if _is_tensor(value):
            self._spend(_STEPS_PER_TENSOR)
            return self._tensor(name, value)
        if id(value) in self._above:  # An object may refer to its owner.
            return None
        self._above.add(id(value))
        made = tuple(self._items(value, name)) if type(value) is tuple else self._call(value, name)
        self._above.remove(id(value))
        return made

    def _items(self, values: Iterable[object], name: str) -> list[Any]:
        return [self._value(value, _joined(name, index)) for index, value in enumerate(values)]

    def _dict(self, pairs: _Pairs, name: str) -> dict[Any, Any]:
        keys, values = [], []
        for index, (key, value) in enumerate(pairs):
            # The state of a pickled optimizer is keyed by parameters. Its state dict numbers them instead.
            key = index if _is_tensor(key) else self._value(key, name)
            keys.append(key if isinstance(key, str | int | float | bytes | tuple | None) else index)
            values.append(value)
        self._check_keys(keys)
        return {key: self._value(value, _joined(name, key)) for key, value in zip(keys, values, strict=True)}

    def _check_keys(self, keys: list[Any]) -> None:
        """Pays for hashing the keys and for making text of them. Raises `ValueError` if too many hash alike."""
        self._spend(sum(map(_length, keys)) // _CHARACTERS_PER_STEP)
        if len(keys) <= _MAX_EQUAL_HASHES:
            return
        seen: set[object] = set()
        counts: Counter[int] = Counter()
        for key in keys:
            if key not in seen:
                seen.add(key)
                counts[hash(key)] += 1
                if counts[hash(key)] > _MAX_EQUAL_HASHES:
                    raise ValueError("too many keys have the same hash")

    def _attributes(self, node: Call) -> dict[str, Any]:
        self._spend(node.attribute_count)
        return node.attributes()

    def _texts(self, arguments: Iterable[object]) -> list[str]:
        """Returns the arguments of a path or a device, as text."""
        texts, length = [], 0
        for argument in arguments:
            if not isinstance(argument, str | bytes | int) or (length := length + _length(argument)) > _LONGEST_PATH:
                raise ValueError("not a path or a device")
            texts.append(str(argument))
        self._spend(len(texts) + length // _CHARACTERS_PER_STEP)
        return texts

    def _call(self, node: Call, name: str) -> Tree:
        match node:
            case Call(Global("list", "builtins"), ()):
                return self._items(node.values, name)
            case Call(Global("dict", "builtins"), ()):
                return self._dict(node.pairs, name)
            case Call(Global("set" | "frozenset" as kind, "builtins"), args):
                members = self._items(args[0].values if args else node.values, name)
                if not all(isinstance(member, str | int | float | bytes | None) for member in members):
                    return members
                self._check_keys(members)
                return set(members) if kind == "set" else frozenset(members)
            case Call(Global("OrderedDict", "collections")):
                versions = bare(self._value(self._attributes(node).get("_metadata"), name))
                if isinstance(versions, dict):
                    versions = {module: bare(version) for module, version in versions.items()}
                return Typed("OrderedDict", self._dict(_pairs(node), name), versions)
            case Call(Global("Counter", "collections")):
                return Typed("Counter", self._dict(_pairs(node), name))
            case Call(Global("defaultdict", "collections"), args):
                factory = args[0].name if args and type(args[0]) is Global else None
                return Typed("defaultdict", self._dict(node.pairs, name), factory)
            case Call(Global("deque", "collections"), args):
                longest = args[1] if len(args) > 1 and type(args[1]) is int else None
                return Typed("deque", self._items(node.values, name), longest)
            case Call(Global("encode", "_codecs"), (str(text), "latin1")):
                return self._encode(text, "latin-1")
            case Call(Global("bytes", "builtins"), ()):
                return b""
            case Call(Global("complex", "builtins"), (float(real), float(imaginary))):
                return complex(real, imaginary)
            case Call(Global("Size", "torch"), (tuple(sizes),)):
                return Typed("torch.Size", tuple(self._items(sizes, name)))
            case Call(Global("device", "torch"), (str(), *_) as parts):
                return Typed("torch.device", ":".join(self._texts(parts)))
        if node not in self._arrays:  # An array under several names is a tie.
            self._arrays[node] = self._numpy(node, name)
        return self._arrays[node] or self._object(node, name)

    def _numpy(self, node: Call, name: str) -> Tensor | None:
        """Returns the array or scalar that the call would make, if it is one of plain numbers."""
        kind, shape = "numpy", ()
        match node:
            case Call(Global("scalar"), (dtype, data)):
                kind = "numpy.scalar"
            case Call(Global("_reconstruct"), state=(_, shape, dtype, False, data)):
                pass
            case Call(Global("_frombuffer"), (data, dtype, shape, "C")):
                pass
            case _:
                return None
        match dtype, self._value(data, name):
            case Call(Global("dtype"), (str(code), *_), state=(_, "<" | "|", *_)), bytes() | str() as given:
                raw = self._encode(given) if isinstance(given, str) else given
                known = _NUMPY_CODE.fullmatch(code)
                dtype = dtype_name(known[1], known[2]) if known else None
                if dtype in ITEM_SIZES and is_shape(shape) and len(raw) == math.prod(shape) * ITEM_SIZES[dtype]:
                    blob = LiveBlob(name, dtype, len(raw), lambda at, size: raw[at : at + size])
                    return Tensor.whole(kind, shape, blob)
        return None

    def _object(self, node: Call, name: str) -> Tree:
        """Returns the plain values in an object of an unknown class."""
        function = node.function
        if type(function) is Persistent:  # The legacy format keeps a module's source beside its class.
            function = function.id[1]
        called = f"{function.module}.{function.name}" if type(function) is Global else "an unnamed class"
        fields = self._attributes(node)
        if called.startswith("omegaconf.") and (held := fields.keys() & {"_content", "_val"}):
            return self._value(fields[held.pop()], name)  # The rest is the library's own bookkeeping.
        if not self._modules_above:
            self.classes.add(called)
        if all(type(fields.get(field)) is Call for field in _MODULE_FIELDS):
            return self._module(fields, name)
        if node.pairs or fields:
            return self._dict(node.pairs or fields.items(), name)
        if node.values:
            return self._items(node.values, name)
        if node.state is not None:
            return self._value(node.state, name)
        if called.startswith("pathlib."):
            return posixpath.join("", *self._texts(node.args))
        return self._value(node.args[0] if len(node.args) == 1 else node.args, name)

    def _module(self, fields: dict[str, Any], name: str) -> Tree:
        """Returns a pickled module's state dict. Its other attributes are walked too, as each tensor needs a name."""
        self._modules_above += 1
        parameters, buffers, children = (self._dict(_pairs(fields.pop(field)), name) for field in _MODULE_FIELDS)
        transient = self._dict(fields.items(), name).get("_non_persistent_buffers_set")
        self._modules_above -= 1
        transient = transient if isinstance(transient, set) else set()
        state = {key: value for key, value in (parameters | buffers).items() if value and key not in transient}
        state |= {f"{child}.{key}": value for child, own in children.items() if own for key, value in own.items()}
        self._spend(len(state))
        return state
