"""Reads `[tool.inspector]` in pyproject.toml."""

import difflib
import tomllib
from pathlib import Path
from typing import Any

from inspector.exceptions import InspectorError

_NUMBER, _COUNT = ((int, float), "a number"), ((int,), "a whole number")
_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    "allowed": ((int, float, dict), "a number, or a table of them"),
    "precision": ((str, dict), "a type's name, or a table of them"),
    "max-slowdown": _NUMBER,
    "max-error": _NUMBER,
    "max-fallbacks": _COUNT,
    "max-memory-growth": _NUMBER,
    "warmup": _COUNT,
}


def read_settings(path: Path | None) -> dict[str, Any]:
    """From `path`, or else the nearest pyproject.toml from here up. The keys are as argparse spells them."""
    nearby = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    if (file := path or next(filter(Path.is_file, nearby), None)) is None:
        return {}
    table, settings = _table(file), {}
    if path and table is None:
        raise InspectorError(f"{file}: has no [tool.inspector]; put the settings under that heading")
    for written, value in (table or {}).items():
        if (key := written.lower().replace("_", "-")) not in _KINDS:
            near = difflib.get_close_matches(key, _KINDS, n=1)
            remedy = f"did you mean {near[0]}?" if near else f"choose from {', '.join(_KINDS)}"
            raise InspectorError(f"{file}: [tool.inspector] has no setting {written!r}; {remedy}")
        if type(value) not in _KINDS[key][0]:
            raise InspectorError(f"{file}: {written} is {value!r}; give {_KINDS[key][1]}")
        if (key := key.replace("-", "_")) in settings:
            raise InspectorError(f"{file}: {written} is set twice; remove one")
        settings[key] = _dotted(value) if isinstance(value, dict) else value
    return settings


def _table(file: Path) -> dict[str, Any] | None:
    try:
        document = tomllib.loads(file.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InspectorError(f"{file}: cannot be read as TOML in UTF-8 ({error}); mend it, or use --config") from None
    headings = {
        f"{top}.{name}": table
        for top, tables in document.items()
        if isinstance(tables, dict)
        for name, table in tables.items()
    }
    for heading in (*document, *headings):
        if heading != "tool.inspector" and difflib.get_close_matches(
            heading.lower(), ["tool.inspector", "inspector"], cutoff=0.85
        ):
            raise InspectorError(f"{file}: has a heading [{heading}]; did you mean [tool.inspector]?")
    if not isinstance(table := headings.get("tool.inspector"), dict | None):
        raise InspectorError(f"{file}: tool.inspector is not a table; write it as the heading [tool.inspector]")
    return table


def _dotted(table: dict[str, Any]) -> dict[str, Any]:
    """TOML takes an unquoted module path for nested tables."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= (
            {f"{key}.{rest}": item for rest, item in _dotted(value).items()}
            if isinstance(value, dict)
            else {key: value}
        )
    return flat
