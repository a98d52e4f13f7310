"""Finds the module and the line of the model that a node comes from."""

import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace

from inspector.ir.graph import Graph, Node, Origin

NO_MODULE = "_empty_nn_module_stack"  # begins the path that export gives a node which it adds itself

_FRAME = re.compile(r'^ *File "(?P<file>[^"\n]+)", line (?P<line>\d+).*(?:\n(?! *File ")(?P<code>.*))?', re.MULTILINE)

# Frames of the frameworks, installed or in a checkout, and of code that they generate. Other libraries,
# such as transformers, hold the model itself, as do ExecuTorch's examples. A user's own folder may be called torch too.
_NOT_THE_MODEL = re.compile(
    r"^<(eval_with_key|frozen|lambda|generated)"
    r"|(^|-packages/)(torch/|torchao/|kernels/|executorch/(?!examples/))"
    r"|/torch/(_\w+|amp|ao|autograd|export|functional|fx|nn|overrides|utils)[/.]"
    r"|/inspector/prompting/modules\.py$"
)

# IPython names a cell as a temporary file, which it never writes.
_CELL = re.compile(r"[/\\]ipykernel_\d+[/\\](?P<hash>\d+)\.py$")

# "key,path,class", where the key may hold commas inside brackets.
_STACK_ENTRY = re.compile(
    r"(?P<key>(?:[^,(\[]|\([^()]*(?:\([^()]*\)[^()]*)*\)|\[[^\[\]]*\])*),(?P<path>.*),(?P<type>[^,]*)"
)


def read_origin(metadata: dict[str, str]) -> Origin:
    return Origin(_module(metadata.get("nn_module_stack") or ""), *source_line(metadata.get("stack_trace") or ""))


def source_line(stack_trace: str) -> tuple[str | None, str | None]:
    """Returns the name of the innermost line that is the model's own, and the text of that line."""
    for frame in reversed(list(_FRAME.finditer(stack_trace))):
        if is_the_model(frame["file"]):
            return line_name(frame["file"], frame["line"]), (frame["code"] or "").strip() or None
    return None, None


def running_line(caller: Callable[..., object]) -> tuple[str, int] | None:
    """The file and the innermost line of the model that `caller` is running, if it has any outside torch."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_code is caller.__code__:
            break
        is_ours = frame.f_globals.get("__name__", "").startswith("inspector.")
        if not is_ours and is_the_model(frame.f_code.co_filename):
            return frame.f_code.co_filename, line
    return None


def line_name(file: str, line: int | str) -> str:
    """As "file:line" or, in a notebook, as its tracebacks have it: "Cell In[1], line 10".

    Only the kernel that ran a cell knows its number. Elsewhere, the hash in the file's name tells cells apart.
    """
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    label_of = getattr(shell.compile, "format_code_name", None) if shell else None  # new in IPython 8
    if label := label_of and label_of(file):
        return f"{' '.join(label)}, line {line}"
    if cell := _CELL.search(file):
        return f"notebook cell {cell['hash']}, line {line}"
    return f"{file}:{line}"


def is_the_model(file: str) -> bool:
    return not _NOT_THE_MODEL.search(file.replace("\\", "/"))


def _module(stack: str) -> str | None:
    entry = _STACK_ENTRY.fullmatch(stack.rpartition(";")[2])
    return None if entry is None or entry["path"].startswith(NO_MODULE) else entry["path"]


def module_stack(stack: str) -> dict[str, tuple[str, str]]:
    """Each module's path and class by its key, outermost first."""
    entries = filter(None, map(_STACK_ENTRY.fullmatch, stack.split(";")))
    return {entry["key"]: (entry["path"], entry["type"]) for entry in entries}


def with_borrowed_origins(graph: Graph) -> Graph:
    """Quantizers have no module of their own. Each takes that of its tensor's maker or, failing one, its user.

    So does the size arithmetic that export adds.
    """
    origins: dict[Node, Origin] = {}
    for node in graph.nodes:
        maker = graph.producers.get(node.inputs[0]) if node.inputs else None
        is_added = node.origin == Origin() and graph.specs.keys().isdisjoint(node.outputs)
        if not node.info.quantizer_role and not is_added:
            origins[node] = node.origin
        elif maker in origins:
            origins[node] = origins[maker]
    for node in reversed(graph.nodes):
        if node not in origins:
            origins[node] = next((origins[user] for user in graph.users(node) if user in origins), node.origin)
    return replace(graph, nodes=tuple(replace(node, origin=origins[node]) for node in graph.nodes))
