"""Reads the tensors that users save: .pt, .npy, .npz and .safetensors files."""

from pathlib import PurePath
from typing import Any

from inspector.exceptions import InspectorError
from inspector.formats import limits
from inspector.formats.archives import ZIP_ERRORS, open_zip
from inspector.formats.source import Source

SUFFIXES = (".pt", ".pth", ".npy", ".npz", ".safetensors")


def read_tensor_file(source: Source) -> Any:
    """What `torch.save` was given, an array, or a dictionary of named arrays."""
    # These import torch, which opening a dump does without.
    import numpy as np
    import safetensors.torch

    from inspector.formats.pickles import load_tensors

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
                return safetensors.torch.load(file.read())
        except (*ZIP_ERRORS, MemoryError, safetensors.SafetensorError) as error:
            raise InspectorError(f"{source.name}: not a readable {suffix} file ({error}); save it again") from None
        return load_tensors(file.read(), f"{source.name}: the file")
