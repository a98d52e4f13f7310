"""Times that are made up, so that no test depends on a clock."""

import dump_builder as w
import numpy as np
import pytest
import torch
from cases import LANGUAGE
from torch import nn

import inspector

MS = 1_000_000


def dump(parts, pause=0):
    """`parts` has a row for each run, and in it each operator's milliseconds."""
    blocks, now = [], 0
    for run in np.reshape(parts, (len(parts), -1)):
        start, events = now, []
        for instruction, time in enumerate(run):
            events += w.kernel(instruction, "add.out", now, now + int(time * MS))
            now += int(time * MS)
        blocks.append(w.block(*events, w.span("Method::execute", start, now)))
        now += int(pause * 1000 * MS)
    return w.dump(*blocks)


def noisy(seed, runs=30):
    return np.random.default_rng(seed).lognormal(0, 0.02, (runs, 6))


@pytest.mark.parametrize(
    ("factor", "pause", "verdict"),
    [
        (1, 0, "passed"),
        (1.05, 0, "passed"),
        (1.15, 0, "inconclusive"),
        (1.7, 0, "inconclusive"),  # as two bursts of one model can be
        (2, 0, "regressed"),
        (3, 0, "regressed"),
        (1.5, 0.1, "inconclusive"),
        (1.7, 0.1, "regressed"),
        (0.3, 0, "passed"),
    ],
)
def test_a_slowdown_must_exceed_the_drift_between_captures(factor, pause, verdict):
    assert inspector.diff(dump(noisy(0), pause), dump(factor * noisy(1), pause)).verdict == verdict


def stalled(parts):
    """Another process takes the core for as long as a run takes, in another operator each time."""
    parts[np.arange(len(parts)), np.arange(len(parts)) % 6] += 6
    return parts


def test_stalls_in_every_run_are_neither_a_regression_nor_a_pass():
    (row,) = inspector.diff(dump(noisy(0)), dump(stalled(noisy(1)))).latency.to_dict("records")
    assert (row["status"], row["low"] > 0.9, abs(row["best_change"]) < 0.05) == ("may be slower", True, True)


def test_a_disturbed_baseline_does_not_let_a_slow_candidate_pass():
    assert inspector.diff(dump(stalled(noisy(0))), dump(2 * noisy(1))).verdict == "inconclusive"


def test_stalls_in_short_operators_excuse_a_long_one():
    """The long operator is never spared, so its quickest time is no better than its usual one."""
    times = np.array([0.2] * 5 + [40])
    old, slow = noisy(0) * times, noisy(1) * times
    slow[:, -1] *= 3
    assert inspector.diff(dump(old), dump(slow)).verdict == "regressed"
    slow[::2, 0] += 4  # so the short ones take three times as long too, on average
    assert inspector.diff(dump(old), dump(slow)).verdict == "inconclusive"


def test_the_best_time_of_a_disturbed_capture_is_discounted():
    assert inspector.diff(dump(noisy(0)), dump(1.9 * stalled(noisy(1)))).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("candidate", "warmup", "status"),
    [(dump(3 * noisy(1), pause=0.1), 0, "only one paused between runs"), (dump(noisy(1)), 27, "too few runs after")],
    ids=["pause", "warmup"],
)
def test_times_that_cannot_be_compared_are_inconclusive(candidate, warmup, status):
    found = inspector.diff(dump(noisy(0)), candidate, warmup=warmup)
    assert (found.verdict, found.latency["status"].item().startswith(status)) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("rare", "factor", "name"), [(10, 3, "long runs"), (0.05, 3, "short runs"), (10, 1, None)], ids=str
)
def test_a_rare_kind_of_run_is_timed_apart_with_no_shapes_to_go_by(rare, factor, name):
    old, new = noisy(0, 36), noisy(1, 36)
    old[::6] *= rare
    new[::6] *= rare * factor
    found = inspector.diff(dump(old), dump(new))
    assert found.latency.query("status == 'slower'")["inputs"].tolist() == ([name] if name else [])
    assert found.verdict == ("regressed" if name else "passed")


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(8, 50)

    def forward(self, tokens, pos):
        return self.head(self.embed(tokens) + pos)


@pytest.fixture(scope="module")
def generating(tmp_path_factory):
    """Captures prompts of these lengths, on a target that says how many milliseconds each took."""
    example, length = (torch.zeros(1, 6, dtype=torch.long), torch.tensor([0])), torch.export.Dim("n", min=1, max=64)
    program = torch.export.export(Scores().eval(), example, dynamic_shapes=({1: length}, None))

    def capture(lengths, time):
        def target(program):
            module = program.module()

            def run(tokens, pos):
                run.nanoseconds = int(time(tokens.shape[1]) * MS)
                return module(tokens, pos)

            return run

        inputs = [(torch.zeros(1, length, dtype=torch.long), torch.tensor([0])) for length in lengths]
        return inspector.capture(program, inputs, tmp_path_factory.mktemp("capture"), on=target)

    return capture


def statuses(found):
    return found.latency[["phase", "inputs", "status"]].fillna("").values.tolist()


def test_a_slow_prefill_fails_among_many_decode_steps(generating):
    lengths = [6, 1, 1, 1, 1, 1] * 5
    found = inspector.diff(generating(lengths, lambda n: 100), generating(lengths, lambda n: 300 if n > 1 else 100))
    assert statuses(found) == [["prefill", "", "slower"], ["decode", "", "no clear change"]]
    assert (found.verdict, "failed       time of prefill" in repr(found)) == ("regressed", True)


def test_a_lone_slow_prefill_does_not_pass(generating):
    lengths = [6, *[1] * 10]
    old = generating(lengths, lambda n: 100)
    assert inspector.diff(old, generating(lengths, lambda n: 300 if n > 1 else 100)).verdict == "inconclusive"
    assert repr(inspector.diff(old, old)).startswith("PASSED, lined up by node; not checked: time of prefill")


def test_sizes_are_timed_apart(generating):
    lengths = [4, 4, 4, 32] * 5
    found = inspector.diff(generating(lengths, lambda n: 100), generating(lengths, lambda n: 300 if n > 4 else 100))
    assert statuses(found) == [["prefill", "[1, 4] [1]", "no clear change"], ["prefill", "[1, 32] [1]", "slower"]]


def test_sizes_that_come_once_are_pooled(generating):
    old, new = (generating(range(2, 40, 3), lambda n, factor=factor: factor * 100 * n) for factor in (1, 2))
    (row,) = inspector.diff(old, new).latency.to_dict("records")
    assert (row["status"], row["low"], row["high"]) == ("slower", pytest.approx(1), pytest.approx(1))
    assert inspector.diff(old, old).verdict == "passed"


def test_the_phases_of_a_real_dump_have_a_row_each():
    found = inspector.diff(LANGUAGE / "one_method", LANGUAGE / "one_method")
    assert found.latency[["phase", "baseline_runs"]].values.tolist() == [["prefill", 1], ["decode", 7]]


def test_a_capture_on_a_target_keeps_when_its_runs_began(tmp_path):
    dump = inspector.capture(nn.ReLU(), torch.ones(2), tmp_path, on=lambda program: program.module(), repeats=3)
    starts = dump.events().query("name == 'Method::execute'")["start"]
    assert starts.diff().dropna().gt(0).tolist() == [True, True]
