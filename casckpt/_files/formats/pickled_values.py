"""The outline of a pickle as a tree of plain values. An object of any other class becomes its attributes."""

import math
import posixpath
import re
from collections.abc import Callable, Iterable
from typing import Any

from casckpt._files.formats.layout import is_shape
from casckpt._files.formats.numpy import dtype_name
from casckpt._files.formats.pickles import MAX_STEPS, Global, Node, Persistent
from casckpt._format.contents import CODE, MAX_DEPTH, Blob, Tensor, Tree, Typed, bare
from casckpt._format.dtypes import ITEM_SIZES

_LONGEST_NAME = 1024
_MODULE_FIELDS = ("_parameters", "_buffers", "_modules")
_NUMPY_CODE = re.compile(r"([biufc])([0-9]{1,2})")
_Pairs = Iterable[tuple[Any, Any]]


def attributes(node: object) -> dict[str, Any]:
    """Of a pickled object, as far as they are named by text."""
    state = node.state if isinstance(node, Node) else None
    parts = state if type(state) is tuple else (state,)  # An object with slots has two dicts.
    return {key: value for part in parts if type(part) is Node for key, value in part.pairs if type(key) is str}


def _pairs(node: Node) -> _Pairs:
    match node.args:
        case (Node(pairs=[_, *_] as given),):
            return [*given, *node.pairs]
        case (Node(values=items),):  # Python 2 passes an OrderedDict its items as a list of lists.
            rows = [item.values if type(item) is Node else item for item in items]
            return [*((key, value) for key, value in rows), *node.pairs]
    return node.pairs


def _is_tensor(value: object) -> bool:
    match value:
        case Node(Global(name, module)):
            return name.startswith("_rebuild_") and module.startswith("torch")
    return False


def _joined(name: str, key: object) -> str:
    if len(joined := f"{name}.{key}" if name else str(key)) > _LONGEST_NAME:
        raise ValueError("the name is too long")
    return joined


class Interpreter:
    """`tensor(name, call)` makes what a call to one of torch's `_rebuild_` functions stands for."""

    def __init__(self, tensor: Callable[[str, Node], Tensor]) -> None:
        self.classes: set[str] = set()
        self._tensor, self._steps = tensor, 0
        self._above: set[int] = set()

    def tree(self, root: object, name: str = "") -> Tree:
        """Raises `ValueError` for a pickle that no library would write."""
        try:
            return self._value(root, name)
        except (TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ValueError("a malformed value") from error

    def _value(self, value: Any, name: str) -> Any:
        self._steps += 1
        if self._steps > MAX_STEPS or len(self._above) > MAX_DEPTH or type(value) is Persistent:
            raise ValueError("too many values, or a storage outside a tensor")
        if type(value) is Global:
            is_dtype = value.module == "torch" and value.name in ITEM_SIZES
            return Typed("torch.dtype", value.name) if is_dtype else Typed(CODE, None)
        if type(value) not in (tuple, Node):
            return bytes(value) if type(value) is bytearray else value
        if _is_tensor(value):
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
        made = {}
        for index, (key, value) in enumerate(pairs):
            # The state of a pickled optimizer is keyed by parameters. Its state dict numbers them instead.
            key = index if _is_tensor(key) else self._value(key, name)
            key = key if isinstance(key, str | int | float | bytes | tuple | None) else index
            made[key] = self._value(value, _joined(name, key))
        return made

    def _call(self, node: Node, name: str) -> Tree:
        match node:
            case Node(Global("list", "builtins"), ()):
                return self._items(node.values, name)
            case Node(Global("dict", "builtins"), ()):
                return self._dict(node.pairs, name)
            case Node(Global("set" | "frozenset" as kind, "builtins"), args):
                members = self._items(args[0].values if args else node.values, name)
                plain = all(isinstance(member, str | int | float | bytes | None) for member in members)
                return (set if kind == "set" else frozenset)(members) if plain else members
            case Node(Global("OrderedDict", "collections")):
                versions = bare(self._value(attributes(node).get("_metadata"), name))
                if isinstance(versions, dict):
                    versions = {module: bare(version) for module, version in versions.items()}
                return Typed("OrderedDict", self._dict(_pairs(node), name), versions)
            case Node(Global("Counter", "collections")):
                return Typed("Counter", self._dict(_pairs(node), name))
            case Node(Global("defaultdict", "collections"), args):
                factory = args[0].name if args and type(args[0]) is Global else None
                return Typed("defaultdict", self._dict(node.pairs, name), factory)
            case Node(Global("deque", "collections"), args):
                return Typed("deque", self._items(node.values, name), args[1] if args[1:] else None)
            case Node(Global("encode", "_codecs"), (str(text), "latin1")):
                return text.encode("latin-1")
            case Node(Global("bytes", "builtins"), ()):
                return b""
            case Node(Global("complex", "builtins"), (float(real), float(imaginary))):
                return complex(real, imaginary)
            case Node(Global("Size", "torch"), (tuple(sizes),)):
                return Typed("torch.Size", tuple(self._items(sizes, name)))
            case Node(Global("device", "torch"), (str(), *_) as parts):
                return Typed("torch.device", ":".join(map(str, parts)))
        return self._numpy(node, name) or self._object(node, name)

    def _numpy(self, node: Node, name: str) -> Tensor | None:
        kind, shape = "numpy", ()
        match node:
            case Node(Global("scalar"), (dtype, data)):
                kind = "numpy.scalar"
            case Node(Global("_reconstruct"), state=(_, shape, dtype, False, data)):
                pass
            case Node(Global("_frombuffer"), (data, dtype, shape, "C")):
                pass
            case _:
                return None
        match dtype, self._value(data, name):
            case Node(Global("dtype"), (str(code), *_), state=(_, "<" | "|", *_)), bytes() | str() as given:
                raw = given.encode() if isinstance(given, str) else given
                known = _NUMPY_CODE.fullmatch(code)
                dtype = dtype_name(known[1], known[2]) if known else None
                if dtype in ITEM_SIZES and is_shape(shape) and len(raw) == math.prod(shape) * ITEM_SIZES[dtype]:
                    return Tensor.whole(kind, shape, Blob(name, dtype, len(raw), lambda at, size: raw[at : at + size]))
        return None

    def _object(self, node: Node, name: str) -> Tree:
        function = node.function
        if type(function) is Persistent:  # The legacy format keeps a module's source beside its class.
            function = function.id[1]
        called = f"{function.module}.{function.name}" if type(function) is Global else "an unnamed class"
        self.classes.add(called)
        fields = attributes(node)
        if all(type(fields.get(field)) is Node for field in _MODULE_FIELDS):
            return self._module(fields, name)
        if node.pairs or fields:
            return self._dict(node.pairs or fields.items(), name)
        if node.values:
            return self._items(node.values, name)
        if node.state is not None:
            return self._value(node.state, name)
        if called.startswith("pathlib."):
            return posixpath.join("", *map(str, node.args))
        return self._value(node.args[0] if len(node.args) == 1 else node.args, name)

    def _module(self, fields: dict[str, Any], name: str) -> Tree:
        """Its state dict. The other attributes are read too, since every tensor in the file needs a name."""
        known = set(self.classes)
        parameters, buffers, children = (self._dict(_pairs(fields.pop(field)), name) for field in _MODULE_FIELDS)
        transient = self._dict(fields.items(), name).get("_non_persistent_buffers_set", ())
        self.classes.intersection_update(known)
        state = {key: value for key, value in (parameters | buffers).items() if value and key not in transient}
        return state | {f"{child}.{key}": value for child, own in children.items() if own for key, value in own.items()}
