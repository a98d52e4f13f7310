"""Turns an operator's table of options into plain arguments, and back."""

import re
from typing import Any

import numpy as np

from inspector.tflite.files import names_in, schema

_ENUMERATIONS = {"padding": "Padding", "fused_activation_function": "ActivationFunctionType"}


def read_options(operator: Any) -> tuple[str | None, dict[str, Any]]:
    """The name of its table, and the fields of that."""
    table = operator.builtinOptions or operator.builtinOptions2
    if table is None:
        return None, {}
    fields = {_schema_name(attribute): _plain(value) for attribute, value in vars(table).items()}
    for name, enumeration in _ENUMERATIONS.items():
        if isinstance(fields.get(name), int):
            fields[name] = names_in(enumeration).get(fields[name], fields[name])
    return type(table).__name__.removesuffix("T"), fields


def write_options(operator: Any, table_name: str, fields: dict[str, Any]) -> None:
    flat = schema()
    union = "BuiltinOptions" if table_name in names_in("BuiltinOptions").values() else "BuiltinOptions2"
    kind, table = getattr(getattr(flat, union), table_name), getattr(flat, f"{table_name}T")()
    for attribute in vars(table):
        name = _schema_name(attribute)
        value = fields.get(name, getattr(table, attribute))
        is_named = name in _ENUMERATIONS and isinstance(value, str)
        setattr(table, attribute, getattr(getattr(flat, _ENUMERATIONS[name]), value) if is_named else value)
    if union == "BuiltinOptions":
        operator.builtinOptionsType, operator.builtinOptions = kind, table
    else:
        operator.builtinOptions2Type, operator.builtinOptions2 = kind, table


def _schema_name(attribute: str) -> str:
    """flatc has made strideW of stride_w."""
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", attribute)


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.tolist() if isinstance(value, np.ndarray) else value
