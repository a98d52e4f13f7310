"""Opens pickled tensors without running code from them."""

import collections
import io
import pickle
import pickletools
import re
import warnings
from typing import Any

import torch

from inspector.exceptions import InspectorError
from inspector.io import limits
from inspector.io.archives import open_zip, read_member

_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_LEGACY_PICKLES = 5  # torch's older format starts with this many, end to end


def vet(stream: io.BytesIO) -> None:
    """Refuses what would stop the unpickler itself: a vast memo, or a tuple too deep or too shared to hash."""
    stack: list[tuple[int, int] | None] = []  # each item's depth and size as a tuple; None for a mark
    memo: dict[int, tuple[int, int] | None] = {}
    length = stream.getbuffer().nbytes
    for code, argument, _ in pickletools.genops(stream):
        if code.name.endswith("PUT") or code.name == "MEMOIZE":
            memo[index := len(memo) if argument is None else argument] = stack[-1]
            if index > length:
                raise ValueError("the memo is larger than the file")
        elif code.name.endswith("GET") or code.name == "DUP":
            stack.append(stack[-1] if argument is None else memo[argument])
        else:
            taken, count = [], len(code.stack_before)
            if pickletools.markobject in code.stack_before:
                taken, count = list(iter(stack.pop, None)), code.stack_before.index(pickletools.markobject)
            taken += [stack.pop() or (0, 1) for _ in range(count)]
            made = 1 + max((depth for depth, _ in taken), default=0), 1 + sum(size for _, size in taken)
            # Only tuples and frozen sets pass a hash on to their members.
            depth, size = made if "TUPLE" in code.name or code.name == "FROZENSET" else (0, 1)
            if code.name == "BUILD":
                depth, size = taken[-1]
            if depth > limits.NESTING or size > limits.LEAVES:
                raise InspectorError("it nests tuples beyond the limits")
            stack += [None if item is pickletools.markobject else (depth, size) for item in code.stack_after]


def check_contents(content: Any) -> None:
    """A few bytes can hold a list that is in itself, or a tensor whose elements all share one place."""
    level, count = [content], 0
    for _ in range(limits.NESTING):
        for tensor in (item for item in level if isinstance(item, torch.Tensor) and item.layout == torch.strided):
            if tensor.nbytes > max(tensor.untyped_storage().nbytes(), limits.ALWAYS_UNPACKED):
                raise InspectorError(f"it has a tensor of shape {list(tensor.shape)} and not its elements")
        groups = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list | tuple)
        ]
        if (count := count + sum(map(len, groups))) > limits.LEAVES:
            break
        if not (level := [item for group in groups for item in group]):
            return
    raise InspectorError(f"it has over the limit of {limits.LEAVES:,} items or {limits.NESTING} levels of nesting")


def _restricted_load(data: bytes) -> Any:
    if data.startswith(b"PK"):
        with open_zip(io.BytesIO(data), "it") as archive:
            for member in (name for name in archive.namelist() if name.lower().endswith(".pkl")):
                vet(io.BytesIO(read_member(archive, member)))
    else:
        stream = io.BytesIO(data)
        for _ in range(_LEGACY_PICKLES):
            vet(stream)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about storage classes and pickle protocols, which the user cannot change
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


class TensorUnpickler(pickle.Unpickler):
    """For what torch.load cannot do: the plain pickles of releases up to 1.2, and mapping weights."""

    def find_class(self, module: str, name: str) -> Any:
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return collections.OrderedDict
            # Wrappers, made anew each time, because a pickle can set attributes on what it is handed.
            case "torch.storage._load_from_bytes":  # torch's own unpickles its bytes without restriction
                return lambda data: _restricted_load(data)
            case "torch._utils._rebuild_tensor_v2":
                return _tensor_builder()
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            # A plain tensor with attributes, which Transformers sets on all that it loads. They are dropped.
            case "torch._tensor._rebuild_from_type_v2":
                return lambda build, kind, arguments, attributes: build(*arguments)
            case "torch.Tensor":
                return None
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")


def _tensor_builder() -> Any:
    def build(storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> torch.Tensor:
        flat = torch.empty(0, dtype=storage.dtype).set_(storage._untyped_storage)
        return flat.as_strided(shape, strides, offset)

    return build


def load_tensors(data: bytes, where: str) -> Any:
    """Tensors, numbers and containers of them, from `torch.save` or from a plain pickle."""
    try:
        if data.startswith(b"PK") or _LEGACY_MAGIC in data[:32]:
            content = _restricted_load(data)
        else:
            vet(io.BytesIO(data))
            content = TensorUnpickler(io.BytesIO(data)).load()
        check_contents(content)
        return content
    except InspectorError as error:
        raise InspectorError(
            f"{where} is refused: {str(error).partition(';')[0]}; save plain tensors instead"
        ) from None
    except Exception as error:  # a damaged pickle can raise anything
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise InspectorError(
                f"{where} holds a {refused[1]}, and opening that could run code; save plain tensors instead"
            ) from None
        raise InspectorError(
            f"{where} is damaged or was not written by torch.save ({type(error).__name__}); save it again"
        ) from None
