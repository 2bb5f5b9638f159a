"""Finds the uncompressed members of a zip archive, and corrects their checksums after rounding."""

import struct
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO

from casckpt._files.formats.layout import ByteRange, CutShortError, RangeFile, reader

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_SIGNATURE = b"PK\x03\x04"
_DIRECTORY_ENTRY = struct.Struct("<28x3H12x")  # The sizes of the three fields that follow it.
_CRC_IN_HEADER, _CRC_IN_DIRECTORY = 14, 16
_HAS_DESCRIPTOR, _DESCRIPTOR_SIGNATURE = 8, b"PK\x07\x08"
_READ_AT_A_TIME = 1 << 20


def _local_header(file: IO[bytes], offset: int) -> tuple[bytes, int]:
    """Returns a member's name, and the offset of its data."""
    file.seek(offset)
    header = file.read(_LOCAL_HEADER.size)
    if len(header) < _LOCAL_HEADER.size or not header.startswith(_SIGNATURE):
        raise ValueError("not a zip member")
    _, name_size, extra_size = _LOCAL_HEADER.unpack(header)
    return file.read(name_size), offset + len(header) + name_size + extra_size


@contextmanager
def _malformed_as_value_error() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, NotImplementedError, OverflowError, struct.error) as error:
        raise ValueError("a malformed archive") from error


def _directory(file: IO[bytes]) -> tuple[list[zipfile.ZipInfo], int]:
    """Returns the members in the order of the central directory, and its offset."""
    with _malformed_as_value_error(), zipfile.ZipFile(file) as archive:
        return archive.infolist(), archive.start_dir


def stored_members(file: IO[bytes], size: int, first_ends: bytes) -> dict[str, ByteRange]:
    """Returns the uncompressed members by name. Raises `ValueError` unless the first's ends with `first_ends`."""
    with _malformed_as_value_error():
        if file.read(len(_SIGNATURE)) == _SIGNATURE and not zipfile.is_zipfile(file):
            raise CutShortError
    # Checked first, so that the directory of some huge unrelated archive is never loaded.
    if not _local_header(file, 0)[0].endswith(first_ends):
        raise ValueError("another kind of archive")
    members, _ = _directory(file)
    # Of several archives in a row, `zipfile` would read only the last.
    if min((member.header_offset for member in members), default=0):
        raise ValueError("there is more in the file than one archive")
    found = {}
    # In the file's order, since a stored file is slow to read back and forth.
    for member in sorted(members, key=lambda member: member.header_offset):
        if member.compress_type == zipfile.ZIP_STORED:
            if not 0 <= member.header_offset <= size - member.file_size:
                raise ValueError("a member lies outside the archive")
            found[member.filename] = ByteRange(_local_header(file, member.header_offset)[1], member.file_size)
    return found


def mend_checksums(file: IO[bytes], size: int, changed: Collection[int]) -> None:
    """Corrects the CRC-32 of the members whose data starts at those offsets. Raises `ValueError` if it is no zip.

    DCP writes several archives in a row. They are mended from the last to the first.
    """
    read_at = reader(file)
    _local_header(file, 0)
    while size:
        members, entry = _directory(RangeFile(read_at, size))
        start_of_archive, end_of_data = min((member.header_offset for member in members), default=0), 0
        for member in members:
            if not end_of_data <= member.header_offset < entry <= size - _DIRECTORY_ENTRY.size:
                raise ValueError("the members are out of order, or lie outside the archive")
            data = ByteRange(_local_header(file, member.header_offset)[1], member.compress_size)
            if (end_of_data := data.offset + data.size) > entry:
                raise ValueError("a member overlaps the directory")
            if data.offset in changed:
                crc = _crc(file, data).to_bytes(4, "little")
                for offset in (entry + _CRC_IN_DIRECTORY, _own_crc_offset(file, member, end_of_data)):
                    file.seek(offset)
                    file.write(crc)
            entry += _DIRECTORY_ENTRY.size + sum(_DIRECTORY_ENTRY.unpack(read_at(entry, _DIRECTORY_ENTRY.size)))
        size = start_of_archive


def _crc(file: IO[bytes], data: ByteRange) -> int:
    file.seek(data.offset)
    crc = 0
    for done in range(0, data.size, _READ_AT_A_TIME):
        crc = zlib.crc32(file.read(min(_READ_AT_A_TIME, data.size - done)), crc)
    return crc


def _own_crc_offset(file: IO[bytes], member: zipfile.ZipInfo, end: int) -> int:
    """Returns where a member's own checksum lies: in its header, or in a descriptor at its data's `end`."""
    if not member.flag_bits & _HAS_DESCRIPTOR:
        return member.header_offset + _CRC_IN_HEADER
    file.seek(end)
    return end + 4 if file.read(4) == _DESCRIPTOR_SIGNATURE else end
