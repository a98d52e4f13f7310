"""Writes the package's named slots from the schemas beside this file. `make bindings` runs it.

flatc's own Python reads one field of one table at a time. Our readers fetch a field of many tables at once, and
for that they need only each field's slot, type and default.
"""

import re
from pathlib import Path

SCHEMAS = Path(__file__).parent
PACKAGE = SCHEMAS.parent / "inspector" / "runtimes" / "executorch"

_SCALARS = {
    "bool": "<u1",
    "byte": "<i1",
    "ubyte": "<u1",
    "int": "<i4",
    "uint": "<u4",
    "long": "<i8",
    "ulong": "<u8",
    "float": "<f4",
    "double": "<f8",
}
_OFFSET = "<u4"  # to a table, or to a vector's table
_DECLARATION = re.compile(r"(table|enum|union) (\w+)(?: : (\w+))? \{(.*?)\}", re.DOTALL)
_FIELD = re.compile(r"(\w+): \[?(?:\w+\.)?(\w+)\]?(?: = (-?\d+))?;")


def module_text(name: str) -> str:
    text = _without_comments(f"{name}.fbs")
    included = "".join(map(_without_comments, re.findall(r'include "(.+)";', text)))
    declarations = _DECLARATION.findall(included + text)
    types = _SCALARS | {"string": "<u1"}
    types |= {title: _SCALARS[base] for kind, title, base, _ in declarations if kind == "enum"}
    unions = {title for kind, title, _, _ in declarations if kind == "union"}
    (identifier,) = re.findall(r'file_identifier (".+");', text)
    parts = [
        f'"""Generated from schema/{name}.fbs by `make bindings`. Do not edit."""\n\n'
        "from enum import IntEnum\n\n"
        "from inspector.io.flatbuffer import Field\n\n"
        f"IDENTIFIER = b{identifier}"
    ]
    for kind, title, _, body in declarations:
        lines = _fields(body, types, unions) if kind == "table" else _members(body, first=int(kind == "union"))
        if lines:
            heading = f"class {title}:" if kind == "table" else f"class {title}(IntEnum):"
            parts.append("\n    ".join([heading, *lines]))
    return "\n\n\n".join(parts) + "\n"


def _without_comments(file: str) -> str:
    return re.sub(r"//.*", "", (SCHEMAS / file).read_text())


def _fields(body: str, types: dict[str, str], unions: set[str]) -> list[str]:
    lines: list[str] = []
    for name, kind, default in _FIELD.findall(body):
        if kind in unions:  # a union takes two slots: which member it is, and the member
            lines.append(f'{name}_type = Field({len(lines)}, "<u1")')
        stated_default = f", {default}" if default else ""
        lines.append(f'{name} = Field({len(lines)}, "{types.get(kind, _OFFSET)}"{stated_default})')
    return lines


def _members(body: str, first: int) -> list[str]:
    lines, number = [], first
    for name, stated in re.findall(r"(\w+)(?: = (\d+))?", body):
        number = int(stated or number)
        lines.append(f"{name} = {number}")
        number += 1
    return lines


if __name__ == "__main__":
    for schema in ("etdump", "program"):
        (PACKAGE / schema / "schema.py").write_text(module_text(schema))
