"""Reads a pickle's structure from its opcodes. Nothing is imported or called: calls are only noted.

The result is a graph, in which a few bytes can stand for a tuple of 2**60 items. So nothing in it may be hashed,
compared, copied or turned into text before its type and size have been checked. Texts are the exception: equal ones are
one object, so a dict can be keyed by them.
"""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any

from casckpt._files.formats.layout import LONGEST_NAME

MAX_STEPS = 2_000_000
"""The most opcodes read, and the most values walked. A tensor takes about thirty opcodes."""

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(frozen=True, slots=True)
class Global:
    """A function or class that the pickle names."""

    name: str
    module: str


@dataclass(eq=False, slots=True)
class Persistent:
    """A value that lies outside the pickle, such as one of torch's storages."""

    id: Any


@dataclass(eq=False, slots=True)
class Call:
    """An object that the pickle would make, with the items and the state that it would get. So is a list or dict."""

    function: Any = None
    args: Any = ()
    values: list[Any] = field(default_factory=list)
    pairs: list[tuple[Any, Any]] = field(default_factory=list)
    state: Any = None

    @property
    def attribute_count(self) -> int:
        """The number of entries that `attributes` would walk."""
        return sum(len(part.pairs) for part in self._dicts())

    def attributes(self) -> dict[str, Any]:
        """Returns the pickled object's attributes, as far as they are named by text."""
        return {key: value for part in self._dicts() for key, value in part.pairs if type(key) is str}

    def _dicts(self) -> list["Call"]:
        # An object with slots has two.
        parts = self.state if type(self.state) is tuple and len(self.state) <= 2 else (self.state,)
        return [part for part in parts if type(part) is Call]


class _Machine:
    """Follows the opcodes on a stack, as `pickle` would."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.outer: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.persistent: list[Persistent] = []
        self.texts: dict[str, str] = {}

    def take(self, count: int | None = None) -> list[Any]:
        """Pops the top `count` values, or all since the last mark."""
        if count is None:
            taken, self.stack = self.stack, self.outer.pop()
            return taken
        return [self.stack.pop() for _ in range(count)][::-1]

    def top(self) -> Call:
        if type(self.stack[-1]) is not Call:
            raise ValueError("not a container")
        return self.stack[-1]

    def run(self, op: str, arg: Any) -> None:
        if op in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            slot = len(self.memo) if arg is None else arg
            # Picklers count up, Python 2's from 1. Slots that were picked freely could all hash alike.
            if not 0 <= slot <= len(self.memo) + 1:
                raise ValueError("the memo has gaps")
            self.memo[slot] = self.stack[-1]
        elif op == "MARK":
            self.outer.append(self.stack)
            self.stack = []
        elif op in ("APPEND", "APPENDS", "ADDITEMS"):
            values = self.take(1 if op == "APPEND" else None)
            self.top().values += values
        elif op in ("SETITEM", "SETITEMS"):
            values = self.take(2 if op == "SETITEM" else None)
            self.top().pairs += zip(values[::2], values[1::2], strict=True)
        elif op == "BUILD":
            state = self.stack.pop()
            self.top().state = state
        elif op in ("POP", "POP_MARK"):
            self.take(1 if op == "POP" else None)
        elif op not in ("PROTO", "FRAME", "STOP", "READONLY_BUFFER"):
            value = self.make(op, arg)
            self.stack.append(value)

    def make(self, op: str, arg: Any) -> Any:
        """Returns the value that an opcode pushes."""
        if op in ("GET", "BINGET", "LONG_BINGET"):
            return self.memo[arg]
        if op in _CONSTANTS:
            return _CONSTANTS[op]
        if op == "TUPLE" or op in _TUPLES:
            return tuple(self.take(_TUPLES.get(op)))
        if op in ("EMPTY_LIST", "EMPTY_DICT", "EMPTY_SET"):
            return Call(Global(op.removeprefix("EMPTY_").lower(), "builtins"))
        if op == "FROZENSET":
            return Call(Global("frozenset", "builtins"), values=self.take())
        if op in ("GLOBAL", "STACK_GLOBAL"):
            module, name = arg.rpartition(" ")[::2] if op == "GLOBAL" else self.take(2)
            if type(module) is not str or type(name) is not str or len(module) + len(name) > LONGEST_NAME:
                raise ValueError("not a name")
            return Global(name, "builtins" if module == "__builtin__" else module)
        if op in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            return Call(*self.take(3 if op == "NEWOBJ_EX" else 2)[:2])
        if op == "BINPERSID":
            self.persistent.append(Persistent(self.stack.pop()))
            return self.persistent[-1]
        if arg is None or op in ("INST", "PERSID", "EXT1", "EXT2", "EXT4"):
            raise ValueError(f"{op} is not followed")
        if op in ("SHORT_BINSTRING", "BINSTRING"):
            arg = _python2_string(arg.encode("latin-1"))
        if type(arg) is str:
            return self.texts.setdefault(arg, arg)
        return bytes(arg) if type(arg) is bytearray else arg


def _python2_string(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def outline(stream: IO[bytes]) -> tuple[Any, list[Persistent]]:
    """Returns the next pickle's value, and the persistent ids in it. Raises `ValueError` if it is malformed."""
    machine = _Machine()
    try:
        for count, (op, arg, _) in enumerate(pickletools.genops(stream)):
            if count > MAX_STEPS:
                raise ValueError("too many opcodes")
            machine.run(op.name, arg)
        return machine.stack.pop(), machine.persistent
    except LookupError as error:
        raise ValueError("the pickle uses a value that it never made") from error
