"""Opens pickled tensors without running code from them."""

import collections
import io
import pickle
import re
import warnings
from typing import Any

import torch

from inspector.exceptions import InspectorError


def _restricted_load(data: bytes) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about storage classes and pickle protocols, which the user cannot change
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


class _TensorUnpickler(pickle.Unpickler):
    """For the plain pickles of releases up to 1.2, which torch.load does not open."""

    def find_class(self, module: str, name: str) -> Any:
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return collections.OrderedDict
            # Wrappers, made anew each time, because a pickle can set attributes on what it is handed.
            case "torch.storage._load_from_bytes":  # torch's own unpickles its bytes without restriction
                return lambda data: _restricted_load(data)
            case "torch._utils._rebuild_tensor_v2":
                return _tensor_builder()
            case "torch._utils._rebuild_parameter":
                return lambda tensor, *_: tensor
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")


def _tensor_builder() -> Any:
    def build(storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> torch.Tensor:
        flat = torch.empty(0, dtype=storage.dtype).set_(storage._untyped_storage)
        return flat.as_strided(shape, strides, offset)

    return build


def load_tensors(data: bytes, where: str) -> Any:
    """Tensors, numbers and containers of them, from `torch.save` or from a plain pickle."""
    try:
        return _restricted_load(data) if data.startswith(b"PK") else _TensorUnpickler(io.BytesIO(data)).load()
    except Exception as error:  # a damaged pickle can raise anything
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise InspectorError(
                f"{where} holds a {refused[1]}, and opening that could run code; save plain tensors instead"
            ) from None
        raise InspectorError(
            f"{where} is damaged or was not written by torch.save ({type(error).__name__}); save it again"
        ) from None
