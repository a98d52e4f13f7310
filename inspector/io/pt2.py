"""Reads what torch.export.save wrote, without running code from it.

torch.export.load unpickles without restriction, and loads any compiled model in the archive. So we read the tensors
ourselves, and torch's deserializer gets only them and a graph that `pt2_graph` has checked.
"""

import io
import json
import pickletools
import zipfile
from pathlib import PurePosixPath
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram
from torch.utils._pytree import tree_unflatten, treespec_loads

from inspector.exceptions import InspectorError
from inspector.io.archives import open_zip, read_member
from inspector.io.pickles import check_contents, load_tensors
from inspector.io.pt2_graph import RefusedError, check_tensor_paths, checked_program, quoted
from inspector.io.source import Source

_GRAPH = "models/model.json"
_EXAMPLE = "data/sample_inputs/model.pt"
_SAVE_AGAIN = "give a file that torch.export.save wrote, in torch 2.8 or later"


def read_program(source: Source) -> ExportedProgram:
    """The program in a .pt2 file. It returns plain tuples and dicts in place of any classes of the model's own."""
    try:
        with source.open() as file, open_zip(file, source.name) as members:
            return _program(_Archive(members, source.name))
    except RefusedError as error:
        raise InspectorError(
            f"{source.name}: cannot be opened safely, because {error}; "
            "if you trust the file, load it in Python with torch.export.load and call inspector.locate"
        ) from None
    except InspectorError:
        raise
    except Exception as error:  # on damaged data, zipfile and torch's deserializer can raise anything
        cause = str(error).strip().partition("\n")[0]
        raise InspectorError(
            f"{source.name}: is damaged, cut or not a saved program ({type(error).__name__}: {quoted(cause)}); "
            f"{_SAVE_AGAIN}"
        ) from None


class _Archive:
    """The members, by their paths below the one top folder, which torch names after the file."""

    def __init__(self, members: zipfile.ZipFile, name: str) -> None:
        self.name = name
        self._members = members
        self._paths = {path.partition("/")[2]: path for path in members.namelist()}

    def __contains__(self, path: str) -> bool:
        return path in self._paths

    def read(self, path: str) -> bytes:
        if path not in self:
            raise InspectorError(f"{self.name}: has no {quoted(path)} in it; {_SAVE_AGAIN}")
        return read_member(self._members, self._paths[path])

    def unpickle(self, path: str) -> Any:
        data = self.read(path)
        try:
            return load_tensors(data, f"its {path}")
        except InspectorError as error:
            cause = str(error).partition(";")[0]
            if "is damaged" in cause:
                raise InspectorError(f"{self.name}: {cause}; {_SAVE_AGAIN}") from None
            raise RefusedError(cause) from None


def _program(archive: _Archive) -> ExportedProgram:
    content = json.loads(archive.read(_GRAPH))
    if (version := content["schema_version"]["major"]) != schema.SCHEMA_VERSION[0]:
        raise InspectorError(
            f"{archive.name}: has format {quoted(version)}, which torch {torch.__version__} does not read; "
            "write it again with this release's torch.export.save"
        )
    program = checked_program(content)
    weights, constants = _tensors(archive, "weights"), _tensors(archive, "constants")
    check_tensor_paths(program, [*weights, *constants])
    takes_named_tuples = "collections.namedtuple" in _stored_input_structure(content)
    example = _example(archive, program.graph_module, takes_named_tuples)
    return serialize.ExportedProgramDeserializer().deserialize(program, weights, constants, example)


def _stored_input_structure(content: dict[str, Any]) -> str:
    return str(content["graph_module"]["module_call_graph"][0]["signature"]["in_spec"])


def _tensors(archive: _Archive, kind: str) -> dict[str, torch.Tensor]:
    """The "weights" or the "constants", by their paths in the model."""
    folder = PurePosixPath("data", kind)
    if (pickled := str(folder / "model.pt")) in archive:  # as torch 2.8 stores them
        saved = archive.unpickle(pickled) if archive.read(pickled) else {}
        return {path: _plain_tensor(tensor, path) for path, tensor in dict.items(saved)}
    storages: dict[str, torch.Tensor] = {}
    tensors = {}
    for path, entry in json.loads(archive.read(str(folder / f"model_{kind}_config.json")))["config"].items():
        if entry["use_pickle"]:
            raise RefusedError(f"{quoted(path)} is a pickled object and not a plain tensor")
        member, meta = str(folder / entry["path_name"]), entry["tensor_meta"]
        if member not in storages:  # tied weights and views of one tensor share a member
            storages[member] = _storage(archive.read(member), meta["device"])
        try:
            tensor = _view(storages[member], meta)
            check_contents(tensor)
        except (RuntimeError, InspectorError):
            raise InspectorError(
                f"{archive.name}: lacks the elements of {quoted(path)}; "
                "export the model with its real weights, and write it again with torch.export.save"
            ) from None
        if entry["is_param"]:
            tensor = torch.nn.Parameter(tensor, meta["requires_grad"])
        tensors[path] = tensor
    return tensors


def _storage(data: bytes, device: dict[str, Any]) -> torch.Tensor:
    # torch's own allocation is aligned as its kernels expect, which that of Python's bytes is not.
    storage = torch.empty(len(data), dtype=torch.uint8)
    storage.numpy().data[:] = data
    return storage.to(serialize.deserialize_device(schema.Device(device["type"], device["index"])))


def _view(storage: torch.Tensor, meta: dict[str, Any]) -> torch.Tensor:
    dtype = serialize.deserialize_scalar_type(meta["dtype"])
    shape = [size["as_int"] for size in meta["sizes"]]
    strides = [stride["as_int"] for stride in meta["strides"]]
    if 0 in shape:
        return storage.new_empty(shape, dtype=dtype)
    elements = storage[: len(storage) - len(storage) % dtype.itemsize].view(dtype)
    # as_strided refuses to reach beyond the storage, where set_ would enlarge it.
    return elements.as_strided(shape, strides, meta["storage_offset"]["as_int"])


def _plain_tensor(value: Any, name: str) -> torch.Tensor:
    """The same elements, without the attributes that a pickle can set in place of a tensor's methods."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        raise RefusedError(f"{quoted(name)} is a {type(value).__name__} and not a plain tensor")
    tensor = torch.Tensor.detach(value)
    if isinstance(value, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, value.requires_grad)
    return tensor.requires_grad_(value.requires_grad)


def _example(archive: _Archive, module: schema.GraphModule, takes_named_tuples: bool) -> Any:
    """The example's arguments and keywords, or None if it was left out.

    torch pastes the example's keys into source, so its values are put into the containers that were checked.
    """
    data = archive.read(_EXAMPLE)
    if not data:
        return None
    stand_ins: list[Any] = [(_AsTuple, name) for name in _foreign_classes(data)] if takes_named_tuples else []
    with torch.serialization.safe_globals(stand_ins):
        saved = archive.unpickle(_EXAMPLE)
    signature = module.module_call_graph[0].signature
    assert signature is not None
    structure = treespec_loads(signature.in_spec)
    inputs = [
        argument
        for argument, spec in zip(module.graph.inputs, module.signature.input_specs, strict=True)
        if spec.type in ("user_input", "constant_input")
    ]
    pairs = zip(structure.flatten_up_to(saved), inputs, strict=True)
    return tree_unflatten([_example_value(value, argument, module.graph) for value, argument in pairs], structure)


def _example_value(value: Any, argument: schema.Argument, graph: schema.Graph) -> Any:
    if argument.type == "as_tensor":
        name = argument.as_tensor.name
        return _plain_tensor(value, name).to(serialize.deserialize_device(graph.tensor_values[name].device))
    if argument.type == "as_string":
        return argument.as_string
    if value is None or type(value) in (bool, int, float):
        return value
    raise RefusedError(f"its example has a {type(value).__name__} in place of a number")


class _AsTuple:
    """Stands in for a named tuple's class, which is not imported."""

    def __new__(cls, *items: Any) -> Any:
        return items


def _foreign_classes(saved: bytes) -> set[str]:
    """What a file from torch.save names, apart from what tensors and ordered dicts need."""
    with open_zip(io.BytesIO(saved), f"the program's {_EXAMPLE}") as members:
        pickles = [read_member(members, path) for path in members.namelist() if path.endswith("/data.pkl")]
    names = {
        str(argument).replace(" ", ".")
        for pickle in pickles
        for code, argument, _ in pickletools.genops(pickle)
        if code.name == "GLOBAL"
    }
    return {name for name in names if not name.startswith(("torch.", "collections."))}
