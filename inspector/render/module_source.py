"""A live module as source code that builds it again, for a fault that only its own Python brings about."""

import inspect
import sys
import sysconfig
import textwrap
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from inspector.ir.graph import Values
from inspector.render.part_source import UnwritableError

_BUILDING = '''\
def built(kind, attributes, parameters, buffers, children):
    """Makes a module without calling its own __init__."""
    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    vars(module).update(attributes)
    for name, tensor in parameters.items():
        module.register_parameter(name, None if tensor is None else torch.nn.Parameter(tensor.clone(), False))
    for name, tensor in buffers.items():
        module.register_buffer(name, None if tensor is None else tensor.clone())
    for name, child in children.items():
        module.add_module(name, child)
    return module


def Part(weights):
    return {root}
'''
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module())) - {"training"}


def module_source(module: torch.nn.Module) -> tuple[str, Values]:
    """The function `Part` with all that it needs, and the weights that it is built from."""
    writer = _Writer()
    root = writer.building(module, "", depth=1)
    definitions = ["\n".join(sorted(writer.imports)), *writer.definitions.values(), _BUILDING.format(root=root)]
    return "\n\n\n".join(text.strip("\n") for text in definitions if text) + "\n", writer.weights


class _Writer:
    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.definitions: dict[str, str] = {}  # the user's own classes, functions and constants, by name
        self.weights: Values = {}

    def building(self, module: torch.nn.Module, path: str, depth: int) -> str:
        state, indent = vars(module), "    " * (depth + 1)
        attributes = {name: value for name, value in state.items() if name not in _OF_EVERY_MODULE}
        tables = [
            {name: self._value(value, f"{path}{name}") for name, value in table.items()}
            for table in (attributes, state["_parameters"], state["_buffers"])
        ]
        children = {name: child for name, child in state["_modules"].items() if child is not None}
        tables.append({name: self.building(child, f"{path}{name}.", depth + 1) for name, child in children.items()})
        listed = ("{" + ", ".join(f"{name!r}: {text}" for name, text in table.items()) + "}" for table in tables)
        lines = "".join(f"\n{indent}{line}," for line in (self._reference(type(module)), *listed))
        return f"built({lines}\n{indent[4:]})"

    def _value(self, value: Any, name: str) -> str:
        if torch.is_tensor(value):
            self.weights[name] = value.detach().cpu().clone()
            return f"weights[{name!r}]"
        if type(value) in (list, tuple):
            items = "".join(f"{self._value(item, f'{name}.{at}')}, " for at, item in enumerate(value))
            return f"({items})" if isinstance(value, tuple) else f"[{items}]"
        if isinstance(value, float):
            return repr(value) if abs(value) < torch.inf else f"float({str(value)!r})"
        if isinstance(value, str | int | torch.dtype | None):
            return repr(value)
        return self._reference(value) if callable(value) and hasattr(value, "__name__") else "None"

    def _reference(self, thing: Any) -> str:
        """Of a class or a function."""
        if _is_from_a_library(thing.__module__):
            self.imports.add(f"import {thing.__module__}")
            return f"{thing.__module__}.{thing.__name__}"
        if not thing.__name__.isidentifier():
            raise UnwritableError("a lambda")
        if thing.__name__ not in self.definitions:
            self.definitions[thing.__name__] = ""
            source = self._class_source(thing) if isinstance(thing, type) else self._function_source(thing)
            del self.definitions[thing.__name__]  # it goes after all that it needs
            self.definitions[thing.__name__] = source
        return str(thing.__name__)

    def _class_source(self, kind: type) -> str:
        """From its methods, whose source can be found even if the class was made in a notebook."""
        bases = ", ".join(map(self._reference, kind.__bases__))
        members = (getattr(member, "__func__", getattr(member, "fget", member)) for member in vars(kind).values())
        methods = [one for one in members if isinstance(one, FunctionType) and one.__name__ != "__init__"]
        body = "\n".join(textwrap.indent(self._function_source(method), "    ") for method in methods)
        return f"class {kind.__name__}({bases}):\n{body or '    pass'}"

    def _function_source(self, function: Any) -> str:
        function = inspect.unwrap(function)
        for name in _names_in(function.__code__) & function.__globals__.keys():
            value = function.__globals__[name]
            if isinstance(value, ModuleType):
                self.imports.add(f"import {value.__name__}" + (f" as {name}" if value.__name__ != name else ""))
            elif name not in self.definitions and (spelt := self._value(value, name)) != name:
                self.definitions[name] = f"{name} = {spelt}"
        try:
            return textwrap.dedent(inspect.getsource(function))
        except OSError as error:
            raise UnwritableError(function.__name__) from error


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _is_from_a_library(module_name: str) -> bool:
    module = sys.modules.get(module_name)
    if module is None or module_name == "__main__":
        return False
    file = getattr(module, "__file__", None)
    return file is None or "site-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
