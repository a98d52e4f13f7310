"""The metrics' names, for code that must not import torch."""

METRICS = ("max_abs", "mean_abs", "max_rel", "mse", "rel_l2", "snr_db", "cosine", "pcc", "mismatches", "nonfinite")
METRIC_TYPES = {name: "Int64" if name in ("mismatches", "nonfinite") else "float64" for name in METRICS}

# For these, higher is better.
LIKENESSES = ("snr_db", "cosine", "pcc")
