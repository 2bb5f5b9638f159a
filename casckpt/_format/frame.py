"""The envelope of all metadata, which is a magic number, msgpack under zstd, and a hash; and checks for its values."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import msgpack
import zstandard
from blake3 import blake3

from casckpt._base.errors import DamagedError, UsageError
from casckpt._base.units import format_size

T = TypeVar("T")

_HASH_SIZE = 32
MAGIC_SIZE = 8
# Decoded bytes for each stored one, so that a small object cannot claim much memory. Ids hardly compress.
_MAX_EXPANSION = 32


@dataclass(frozen=True)
class Frame:
    """Writes and reads one kind of frame."""

    what: str
    """Its name in error messages."""
    magic: bytes
    limit: int
    """The most bytes that it may take, both as stored and as decoded."""

    def seal(self, value: object) -> bytes:
        """Returns the frame that holds `value`."""
        packed = pack(value)
        head = self.magic + zstandard.compress(packed, 3).ljust(len(packed) // _MAX_EXPANSION, b"\0")
        if max(len(packed), len(head) + _HASH_SIZE) > self.limit:
            raise UsageError(
                f"the {self.what} would take {format_size(len(packed))}, and {format_size(self.limit)} is the "
                "most; save long lists of numbers as arrays, and long texts as files"
            )
        return head + blake3(head).digest()

    def check_size(self, size: int) -> None:
        """Raises if no frame of this kind has that size, so that a reader need not fetch it."""
        if not MAGIC_SIZE + _HASH_SIZE < size <= self.limit:
            raise DamagedError(f"its {self.what} has {size} bytes, outside the limits of the format")

    def open(self, data: bytes, parse: Callable[[object], T]) -> T:
        """Checks a frame, and parses its value. `parse` may fail on a wrong shape with any usual built-in error."""
        self.check_size(len(data))
        head = memoryview(data)[:-_HASH_SIZE]
        if head[:MAGIC_SIZE] != self.magic or blake3(head).digest() != data[-_HASH_SIZE:]:
            raise DamagedError(f"its {self.what} fails its hash")
        with self._parsing():
            compressed = head[MAGIC_SIZE:]
            limit = min(self.limit, _MAX_EXPANSION * len(data))
            require(0 < zstandard.frame_content_size(compressed) <= limit, "its decoded size is past the limit")
            return parse(unpack(zstandard.decompress(compressed)))

    def open_packed(self, packed: bytes, parse: Callable[[object], T]) -> T:
        """Parses what `pack` made of this frame's value."""
        with self._parsing():
            return parse(unpack(packed))

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (zstandard.ZstdError, msgpack.UnpackException, ValueError, TypeError, LookupError) as error:
            reason = str(error)[:200] or "it is nested too deeply"
            raise DamagedError(f"its {self.what} is malformed: {reason}") from None


def pack(value: object) -> bytes:
    """Encodes a value as msgpack, in which text may have lone surrogates."""
    return msgpack.packb(value, unicode_errors="surrogatepass")


def unpack(packed: bytes) -> object:
    """Undoes `pack`, in memory that is bounded by the input's size."""
    # A dry run first: msgpack allocates each array for the length that it claims, before it finds the items missing.
    msgpack.Unpacker(io.BytesIO(packed), max_buffer_size=len(packed)).skip()
    return msgpack.unpackb(packed, unicode_errors="surrogatepass")


def require(condition: object, problem: str) -> None:
    """Raises `ValueError` unless the condition holds. In a parser, `Frame.open` reports that as damage."""
    if not condition:
        raise ValueError(problem)


def typed(value: object, kind: type[T]) -> T:
    """Returns the value if it has exactly that type, and raises otherwise."""
    if type(value) is not kind:
        raise TypeError(f"found {type(value).__name__} where {kind.__name__} belongs")
    return value


def natural(value: object) -> int:
    """Returns the value if it is a count of up to 63 bits, and raises otherwise."""
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError("found something else where a count belongs")
    return value


def text(value: object) -> str:
    return typed(value, str)


def list_of(parse: Callable[[object], T], value: object) -> list[T]:
    """Checks that the value is a list, and parses each item."""
    return list(map(parse, typed(value, list)))


def map_of(parse: Callable[[object], T], value: object) -> dict[str, T]:
    """Checks that the value is a map with text for keys, and parses each of its values."""
    return {typed(key, str): parse(item) for key, item in typed(value, dict).items()}
