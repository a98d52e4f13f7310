"""Groups the operators that fell back to the CPU by what the user wrote, with the copies that they cause.

One call in a model, such as attention, may be exported as dozens of kernels, whose own names tell the user nothing.
A timed item says which function it is a part of (`written`), and of which `call` of that. It may have the partitioner's
`reason` for refusing it. A backend's event at a `border` converts a tensor that comes from the CPU or goes to it,
and `across` is the instruction on the other side, if that is known.
"""

import re

import pandas as pd

from inspector.backends.registry import backend_for
from inspector.ir.graph import common_module
from inspector.ir.recording import FROM_CPU, TO_CPU
from inspector.ir.trace import CPUS

LABELS = ["op", "module", "source", "calls", "kernels", "reason", "copies", "remedy"]


def has_accelerator(items: pd.DataFrame) -> bool:
    """Whether an operator on the CPU is one that fell back."""
    kernels = items[items["kind"] == "kernel"]
    is_mixed = kernels["backend"].isin(CPUS).nunique() > 1
    return bool(is_mixed or (items["kind"] == "delegate").any() or kernels["reason"].notna().any())


def fallback_groups(items: pd.DataFrame) -> "pd.Series[int]":
    """For each item, the number of the fallback that its time counts for, or -1. `items` are in the order they ran.

    A fallback is one function on one line of the model. A conversion counts for the one across its border or, where
    that is not known, for the nearest one on its side.
    """
    on_cpu = items[(items["kind"] == "kernel") & items["backend"].isin(CPUS) & items["border"].isna()]
    keys = [on_cpu["written"].fillna(on_cpu["op"]), on_cpu["source"].fillna(on_cpu["module"].map(_pattern))]
    groups = on_cpu.groupby(keys, dropna=False, sort=False).ngroup().reindex(items.index)
    groups = groups.mask(items["border"] == FROM_CPU, groups.ffill()).mask(items["border"] == TO_CPU, groups.bfill())
    by_instruction = dict(zip(on_cpu["instruction"], groups[on_cpu.index], strict=True))
    groups = groups.mask(items["across"].notna(), items["across"].map(by_instruction))
    return groups.fillna(-1).astype(int)


def is_copy(items: pd.DataFrame) -> "pd.Series[bool]":
    return items["border"].notna() | items["only_moves"].eq(True)


def described(members: pd.DataFrame, backends: list[str]) -> dict[str, object]:
    """The `LABELS` of one fallback. Its `members` have their `self_p50`, and `backends` took the rest of the model."""
    kernels = members[members["border"].isna()].sort_values("self_p50", ascending=False, kind="stable")
    op = kernels["written"].fillna(kernels["op"]).iloc[0]
    names = kernels["op"].map(_kernel_name)
    remedies = (backend_for(name).remedies.get(op) for name in backends)
    computes = not is_copy(kernels).all()
    return {
        "op": op,
        "module": _modules(kernels["module"].dropna().unique().tolist()),
        "source": next(iter(kernels["source"].dropna()), None),
        "calls": kernels["call"].astype(object).fillna(kernels["instruction"]).nunique(),
        "kernels": ", ".join(names.unique()),
        "reason": _reasons(names, kernels["reason"]),
        "copies": int(is_copy(members).sum()),
        "remedy": next(filter(None, remedies), None) if computes else None,
    }


def _kernel_name(op: str) -> str:
    """Without its namespace and overload: "where" for both "aten.where.self" and "where.self_out"."""
    return op.split(".")[-2:][0].lstrip("_")


def _pattern(module: object) -> str | None:
    """Stands for the same layer in every block."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", module) if isinstance(module, str) else None


def _modules(modules: list[str]) -> str | None:
    patterns = set(map(_pattern, modules))
    return patterns.pop() if len(modules) > 1 and len(patterns) == 1 else common_module(modules)


def _reasons(names: "pd.Series[str]", reasons: "pd.Series[str]") -> str | None:
    """Each with the kernels that it was given for, the costliest first."""
    by_reason = names.groupby(reasons, sort=False).unique()
    return ". ".join(f"{', '.join(kernels)}: {reason}" for reason, kernels in by_reason.items()) or None
