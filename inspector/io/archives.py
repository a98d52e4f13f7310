"""Opens zip files, of which records, bug reports and saved tensors are all kinds."""

import struct
import zipfile
import zlib
from typing import BinaryIO

from inspector.exceptions import InspectorError
from inspector.io import limits

# zipfile lets through whatever its decoders raise, and RuntimeError for a password.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, RuntimeError, ValueError, OverflowError)


def open_zip(file: BinaryIO, name: str, most: int | None = None) -> zipfile.ZipFile:
    """Refuses one that unpacks to over `most` bytes, or to out of all proportion."""
    most = most or max(limits.EXPANSION * file.seek(0, 2), limits.ALWAYS_UNPACKED)
    archive = zipfile.ZipFile(file)
    if (size := sum(member.file_size for member in archive.infolist())) > most:
        raise InspectorError(f"{name}: unpacks to {size:,} bytes, over the limit of {most:,}; give it uncompressed")
    # For these, zipfile unpacks all of a block at once, whatever size is stated.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
        raise InspectorError(f"{name}: is not compressed with deflate; unpack it, or zip it again in the default way")
    return archive


def read_member(archive: zipfile.ZipFile, member: str) -> bytes:
    with archive.open(member) as stream:
        return stream.read(archive.getinfo(member).file_size)  # without a size, a member could unpack to any
