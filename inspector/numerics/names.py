"""The names of metrics, outcomes and element types, for code that must not import torch."""

METRICS = ("max_abs", "mean_abs", "max_rel", "mse", "rel_l2", "snr_db", "cosine", "pcc", "mismatches", "nonfinite")
METRIC_TYPES = {name: "Int64" if name in ("mismatches", "nonfinite") else "float64" for name in METRICS}

# For these, higher is better.
LIKENESSES = ("snr_db", "cosine", "pcc")

COMPARED = "compared"
UNPAIRED = ONLY_ACTUAL, ONLY_EXPECTED = "only in actual", "only in expected"


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
