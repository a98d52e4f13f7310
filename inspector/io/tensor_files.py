"""Reads the tensors that users save: .pt, .npy, .npz and .safetensors files."""

import re
from pathlib import PurePath
from typing import Any

from inspector.exceptions import InspectorError
from inspector.io import limits
from inspector.io.archives import ZIP_ERRORS, open_zip
from inspector.io.source import Source

SUFFIXES = (".pt", ".pth", ".npy", ".npz", ".safetensors")


def read_tensor_file(source: Source) -> Any:
    """What `torch.save` was given, an array, or a dictionary of named arrays."""
    # These import torch, which opening a dump does without.
    import numpy as np
    import safetensors.torch

    from inspector.io.pickles import load_tensors

    suffix = PurePath(source.name.lower().removesuffix(".gz")).suffix
    if suffix not in SUFFIXES:
        raise InspectorError(f"{source.name}: not a kind of file that we read; save it as {', '.join(SUFFIXES)}")
    with source.open() as file:
        try:
            if suffix == ".npy":
                return np.lib.format.read_array(file, allow_pickle=False)
            if suffix == ".npz":
                open_zip(file, source.name, limits.UNPACKED_BYTES + source.size).close()
                return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            if suffix == ".safetensors":
                tensors = safetensors.torch.load(file.read())  # in an order that differs from one read to the next
                return {key: tensors[key] for key in sorted(tensors, key=_natural_order)}
        except (*ZIP_ERRORS, MemoryError, safetensors.SafetensorError) as error:
            raise InspectorError(f"{source.name}: not a readable {suffix} file ({error}); save it again") from None
        return load_tensors(file.read(), f"{source.name}: the file")


def _natural_order(key: str) -> tuple[str, str]:
    """input_2 comes before input_10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), key.casefold()), key


def read_raw(source: Source, offset: int, count: int, dtype: Any) -> Any:
    """`count` elements of a torch type, from a file that has nothing but their bytes."""
    import torch

    raw = torch.empty(count * dtype.itemsize, dtype=torch.uint8)
    with source.open() as file:
        file.seek(offset)
        file.readinto(raw.numpy())  # type: ignore[attr-defined]
    return raw != 0 if dtype == torch.bool else raw.view(dtype)
