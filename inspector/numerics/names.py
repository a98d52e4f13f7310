"""The names of metrics, outcomes and element types, for code that must not import torch."""

import re

METRICS = ("max_abs", "mean_abs", "max_rel", "mse", "rel_l2", "snr_db", "cosine", "pcc", "mismatches", "nonfinite")
METRIC_TYPES = {name: "Int64" if name in ("mismatches", "nonfinite") else "float64" for name in METRICS}

# For these, higher is better.
LIKENESSES = ("snr_db", "cosine", "pcc")

FLOAT16_MAX = 65504.0

_SPELLINGS = {"half": "float16", "bf16": "bfloat16", "float": "float32", "double": "float64"}
_SPELLINGS |= {f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)}

COMPARED = "compared"
UNPAIRED = ONLY_ACTUAL, ONLY_EXPECTED = "only in actual", "only in expected"


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_spelled(text: object) -> str:
    """torch's name for an element type that a user gave."""
    name = dtype_name(str(text).strip().lower())
    return _SPELLINGS.get(name, name)


def element_bytes(dtype: str) -> int:
    """An element type's name has its bits, but for bool and the packed ones, which take a byte."""
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8 if bits else 1, 1)
