"""Reads `[tool.inspector]` in pyproject.toml."""

import difflib
import tomllib
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any

from inspector.cli.values import count, limit, share
from inspector.exceptions import InspectorError

_READERS: dict[str, Callable[[str], Any]] = {
    "allowed": share,
    "precision": str,
    "max-slowdown": limit,
    "max-error": limit,
    "max-fallbacks": count,
    "max-memory-growth": limit,
    "warmup": count,
}
_BY_NAME = ("allowed", "precision")  # these may be tables


def read_settings(path: Path | None) -> dict[str, Any]:
    """From `path`, or else the nearest pyproject.toml from here up. The keys are as argparse spells them."""
    nearby = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    if (file := path or next(filter(Path.is_file, nearby), None)) is None:
        return {}
    table, settings = _table(file), {}
    if path and table is None:
        raise InspectorError(f"{file}: has no [tool.inspector]; put the settings under that heading")
    for written, value in (table or {}).items():
        if (key := _key(written)) not in _READERS:
            near = difflib.get_close_matches(key, _READERS, n=1)
            remedy = f"did you mean {near[0]}?" if near else f"choose from {', '.join(_READERS)}"
            raise InspectorError(f"{file}: [tool.inspector] has no setting {written!r}; {remedy}")
        if (option := key.replace("-", "_")) in settings:
            raise InspectorError(f"{file}: {written} is set twice; remove one")
        try:
            if isinstance(value, dict) and key in _BY_NAME:
                settings[option] = {name: _READERS[key](str(item)) for name, item in _dotted(value).items()}
            else:
                settings[option] = _READERS[key](str(value))
        except ArgumentTypeError as error:
            raise InspectorError(f"{file}: in {written}, {error}; give it as you would to --{key}") from None
    return settings


def _key(written: str) -> str:
    return written.lower().replace("_", "-")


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
    for heading, table in (document | headings).items():
        is_near = difflib.get_close_matches(heading.lower(), ["tool.inspector", "inspector"], cutoff=0.85)
        has_our_settings = isinstance(table, dict) and any(_key(written) in _READERS for written in table)
        if heading != "tool.inspector" and is_near and has_our_settings:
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
