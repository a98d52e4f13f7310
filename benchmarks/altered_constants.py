"""Alters each number that the judge's files name, up and down, and lists those with which the tests still pass."""

import ast
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch  # noqa: F401  (imported once, for all the children)

ROOT = Path(__file__).parents[1]  # the tests have their own module `cases`, so ours must not be imported
FILES = [
    *sorted(ROOT.glob("inspector/accuracy/judging/*.py")),
    ROOT / "inspector/accuracy/stages/precision.py",
    ROOT / "inspector/locating/step.py",
    ROOT / "inspector/numerics/regions.py",
]
TESTS = [
    "tests/accuracy/test_thresholds.py",
    "tests/accuracy/test_judge.py",
    "tests/accuracy/test_bounds.py",
    "tests/locating/test_precision.py",
    "tests/accuracy/test_own_traces.py",
    "tests/accuracy/test_judging.py",
    "tests/diffing/test_regions.py",
]
FACTOR = 10
COUNTS = ("_PAIRS", "_MOST_REGIONS")  # which must stay whole numbers


def numbers(path):
    """Each with the name that it is assigned to."""
    for statement in ast.parse(path.read_text()).body:
        if isinstance(statement, ast.Assign) and not isinstance(statement.value, ast.Call):
            for node in ast.walk(statement.value):
                if isinstance(node, ast.Constant) and type(node.value) in (int, float):
                    yield ast.unparse(statement.targets[0]), node


def altered(path, number, value):
    lines = path.read_text().splitlines(keepends=True)
    line = lines[number.lineno - 1]
    lines[number.lineno - 1] = f"{line[: number.col_offset]}{value!r}{line[number.end_col_offset :]}"
    return "".join(lines)


def tests_pass(copy):
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    os.chdir(copy)
    sys.path[0] = str(copy)
    sys.dont_write_bytecode = True
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os._exit(pytest.main(["-x", "-q", "-p", "no:cacheprovider", *TESTS]))


def main(names):
    survivors = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for part in ("inspector", "tests"):
            shutil.copytree(ROOT / part, copy / part, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        if not tests_pass(copy):
            sys.exit("the tests fail as they are")
        for path in FILES:
            for name, number in numbers(path):
                lower = max(number.value // FACTOR, 1) if name in COUNTS else number.value / FACTOR
                for value in (number.value * FACTOR, lower) if not names or name in names else ():
                    (copy / path.relative_to(ROOT)).write_text(altered(path, number, value))
                    survives = tests_pass(copy)
                    survivors += survives
                    print(f"{path.name} {name}: {number.value:g} to {value:g}", "SURVIVES" * survives, flush=True)
            shutil.copy(path, copy / path.relative_to(ROOT))
    sys.exit(bool(survivors))


if __name__ == "__main__":
    main(sys.argv[1:])
