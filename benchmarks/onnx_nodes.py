"""`locate` on ONNX's own node tests, on ONNX Runtime. Their stored outputs say whether the runtime is right.

A result that fails its test is wrong, unless onnx_witness.py shows that it is only rounded. Give parts of names to
run only some.
"""

import sys
import traceback
import warnings
from collections import Counter

import numpy as np
import onnxruntime
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx_witness import is_only_rounded
from tabulate import tabulate

import inspector

NEWEST_IR = 13  # that the runtime reads. A test's own is that of the onnx package, whatever its operators need
AGREED = ("right", "healthy"), ("only rounded", "healthy"), ("wrong", "faulty")
FALSE_ALARMS = ("right", "faulty"), ("only rounded", "faulty"), ("random", "faulty")
FALSE_PASSES = ("wrong", "healthy"), ("raises", "healthy"), ("not compared", "healthy")


def arrays(values):
    return [numpy_helper.to_array(one) if isinstance(one, TensorProto) else one for one in values]


def standing(actual, expected, case):
    """By the test's own tolerance."""
    if isinstance(expected, list):
        own = [standing(*pair, case) for pair in zip(actual, expected, strict=True)]
        return max(own, key=["right", "not compared", "wrong"].index, default="right")
    if actual is None:
        return "not compared"
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape or expected.dtype.kind in "OUiub":
        return "right" if np.array_equal(actual, expected) else "wrong"
    is_close = np.allclose(actual.astype(float), expected.astype(float), case.rtol, case.atol, equal_nan=True)
    return "right" if is_close else "wrong"


def trial(case, written_out, target):
    """Whether the runtime is right, and our verdict."""
    inputs, expected = map(arrays, case.data_sets[0])
    feeds = dict(zip((value.name for value in case.model.graph.input), inputs, strict=True))
    case.model.ir_version = min(case.model.ir_version, NEWEST_IR)
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString())
    except Exception:
        return "cannot load it", None
    try:
        diagnosis = inspector.locate(case.model, feeds, on=target)
    except inspector.InspectorError as error:
        return "not run", ("refused", str(error))
    except Exception:
        return "not run", ("crashed", traceback.format_exc(-2))
    try:
        # A session takes and gives only NumPy's own types as arrays.
        is_plain = all(getattr(one, "dtype", np.dtype(float)).isbuiltin == 1 for one in (*inputs, *expected))
        feeds = {name: np.asarray(value) for name, value in feeds.items()}
        outputs = session.run(None, feeds) if is_plain else target(case.model)(**feeds)
    except Exception:
        return "raises", (diagnosis.verdict, repr(diagnosis))
    truth = standing(outputs, expected, case)
    if any("random" in reason for reason in diagnosis.unchecked["reason"]):
        truth = "random"
    elif truth == "wrong":
        failed = {at: one for at, one in enumerate(outputs) if standing(one, expected[at], case) != "right"}
        truth = "only rounded" if is_only_rounded(failed, case.model, written_out.model, feeds) else truth
    return truth, (diagnosis.verdict, repr(diagnosis))


def main(parts):
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    target, counts = inspector.targets.onnxruntime(), Counter()
    cases = {case.name: case for case in collect_testcases(None)}
    for case in cases.values():
        if not parts or any(part in case.name for part in parts):
            truth, found = trial(case, cases.get(f"{case.name}_expanded", case), target)
            counts[truth, found and found[0]] += 1
            if found and (truth, found[0]) not in AGREED:
                print(f"{case.name}: {truth}, {found[0]}:", found[1] if parts else " ".join(found[1].split())[:400])
    print(tabulate([(*key, count) for key, count in counts.most_common()], ["the runtime", "verdict", "tests"]))
    return any(counts[key] for key in (*FALSE_ALARMS, *FALSE_PASSES, ("not run", "crashed")))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
