"""The metrics' names, for code that must not import torch."""

METRICS = ("max_abs", "mean_abs", "max_rel", "mse", "rel_l2", "snr_db", "cosine", "pcc", "mismatches", "nonfinite")

# For these, higher is better.
LIKENESSES = ("snr_db", "cosine", "pcc")
