"""Where the uncompressed members of a zip archive lie."""

import struct
import zipfile
from typing import IO

from casckpt._files.formats.layout import CutShortError, Extent

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_SIGNATURE = b"PK\x03\x04"


def _local_header(file: IO[bytes], offset: int) -> tuple[bytes, int]:
    """A member's name, and the offset of its data."""
    file.seek(offset)
    header = file.read(_LOCAL_HEADER.size)
    if len(header) < _LOCAL_HEADER.size or not header.startswith(_SIGNATURE):
        raise ValueError("not a zip member")
    _, name_size, extra_size = _LOCAL_HEADER.unpack(header)
    return file.read(name_size), offset + len(header) + name_size + extra_size


def stored_members(file: IO[bytes], size: int, first_ends: bytes) -> dict[str, Extent]:
    """The uncompressed members by name. Raises `ValueError` unless the first member's name ends with `first_ends`."""
    if file.read(len(_SIGNATURE)) == _SIGNATURE and not zipfile.is_zipfile(file):
        raise CutShortError
    # Checked first, so that the directory of some huge unrelated archive is never loaded.
    if not _local_header(file, 0)[0].endswith(first_ends):
        raise ValueError("another kind of archive")
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, OverflowError, struct.error) as error:
        raise ValueError("a malformed archive") from error
    # Of several archives in a row, `zipfile` would read only the last.
    if min((member.header_offset for member in members), default=0):
        raise ValueError("there is more in the file than one archive")
    found = {}
    for member in members:
        if member.compress_type == zipfile.ZIP_STORED:
            if not 0 <= member.header_offset <= size - member.file_size:
                raise ValueError("a member lies outside the archive")
            found[member.filename] = Extent(_local_header(file, member.header_offset)[1], member.file_size)
    return found
