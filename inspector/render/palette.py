"""The colours of plots and pages. They are Okabe and Ito's, which colour-blind readers can tell apart."""

BLUE, VERMILION, ORANGE, SKY, GREY = "#0072B2", "#D55E00", "#E69F00", "#56B4E9", "#777777"

# Each kind of timed item: its name in a legend, and its colour.
KINDS = {
    "kernel": ("kernels", ORANGE),
    "delegate": ("delegate calls", SKY),
    "backend": ("inside delegates", BLUE),
    "framework": ("framework", GREY),
}
QUANTIZED = {"weights": ("weights", BLUE), "activations": ("activations", ORANGE), "whole layer": ("whole layer", SKY)}
MEMORY = {"activations": ("activations", SKY), "peak": ("live at the peak", ORANGE), "state": ("state", BLUE)}
VERDICTS = dict.fromkeys(("healthy", "passed", "repaired", "nothing to repair"), BLUE)
VERDICTS |= dict.fromkeys(("faulty", "failed", "regressed", "not repaired", "NaN in the output"), VERMILION)
