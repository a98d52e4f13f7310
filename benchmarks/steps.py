"""What naming the step costs beside finding the layer, on real bugs, and whether layer, step and cause are right.

Give `reported` for the bugs of reported_bugs.py. The first search of each process pays for the runtime's imports, so
a sound model goes first, and is not timed.
"""

import logging
import sys
import time
import warnings
from collections import defaultdict
from importlib import import_module
from unittest.mock import patch

import pandas as pd
import torch
from cases import ROOT

import inspector
from inspector.locating.experiments import Experiments

sys.path.insert(0, str(ROOT / "tests" / "support"))


def timed(seconds, method):
    def call(*arguments):
        start = time.perf_counter()
        try:
            return method(*arguments)
        finally:
            seconds[method.__name__] += time.perf_counter() - start

    return call


def trial(bugs, name):
    case, seconds = bugs.CASES[name](), defaultdict(float)
    inspector.locate(torch.nn.Linear(4, 4).eval(), torch.ones(2, 4), on=case["target"])
    start = time.perf_counter()
    with patch.multiple(
        Experiments,
        explain_fault=timed(seconds, Experiments.explain_fault),
        _with_step=timed(seconds, Experiments._with_step),
    ):
        finding = inspector.locate(case["model"], case["inputs"], on=case["target"]).findings.iloc[0]
    step = seconds["explain_fault"] or seconds["_with_step"]  # a crash's layer is found by experiments too
    layer = time.perf_counter() - start - step
    row = {"bug": name, "module": finding["module"], "cause": finding["cause"], "step": finding["step"]}
    return row | {"expected": bugs.STEPS[name], "layer, s": layer, "step, s": step, "ratio": step / layer}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    module = import_module("reported_bugs" if "reported" in sys.argv else "real_bugs")
    print(pd.DataFrame(trial(module, name) for name in module.STEPS).to_markdown(index=False, floatfmt=".2f"))
