"""Finds the keys by which a delegate's blob may ask for weights that are stored apart, whatever its format."""

import mmap
import re

_AFTER_NUL = re.compile(rb"(?<=\x00)[!-~]{4,}")
_WORD = re.compile(rb'[^\s"]+')
_LENGTH_BYTES = 4
_MOST_TEXT_BYTES = 1 << 20


def possible_keys(file: bytes | mmap.mmap, start: int, size: int) -> list[str]:
    """The strings in the blob, each once."""
    end = start + size
    if size <= _MOST_TEXT_BYTES and file.find(b"\x00", start, end) < 0:
        found = _WORD.findall(file, start, end)  # Core ML writes JSON, and Metal a key on each line
    else:
        found = _binary_strings(file, start, end)[::-1]  # a FlatBuffer is written back to front
    return [text.decode(errors="replace") for text in dict.fromkeys(found)]


def _binary_strings(file: bytes | mmap.mmap, start: int, end: int) -> list[bytes]:
    """A FlatBuffer and C end a string with NUL. CUDA only puts its length before it, so other bytes may run on."""
    found = []
    for match in _AFTER_NUL.finditer(file, start, end):
        text = match[0]
        length = int.from_bytes(file[match.start() - _LENGTH_BYTES : match.start()], "little")
        if 0 < length <= len(text):
            found.append(text[:length])
        elif file[match.end() : match.end() + 1] == b"\x00":
            found.append(text)
    return found
