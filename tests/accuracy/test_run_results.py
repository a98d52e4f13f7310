"""How much work the answers take, counted in passes of the judge and of the reference over a run."""

from collections import Counter

import pytest
from cases import CORPUS, load
from planting import plant

import inspector
from inspector.accuracy.judging.judge import _Judge
from inspector.accuracy.reference import _Visitor


@pytest.fixture
def passes(monkeypatch):
    """By "judge" or "replay", and by run."""
    counts = {"judge": Counter(), "replay": Counter()}

    def count(kind, name, trace_of):
        start = kind.__init__

        def counted(self, subject, *arguments, **options):
            trace = trace_of(subject)
            if trace.observations:  # the export check holds one graph to another, with no device in it
                counts[name][trace.run] += 1
            start(self, subject, *arguments, **options)

        monkeypatch.setattr(kind, "__init__", counted)

    count(_Judge, "judge", lambda trace: trace)
    count(_Visitor, "replay", lambda setup: setup.trace)
    return counts


@pytest.mark.parametrize("name", ["cnn", "kv_cache", "two_methods", "nan"])
def test_a_report_judges_each_run_once_and_replays_none_twice(name, passes):
    dump = load(name)
    inspector.report(dump)
    assert passes["judge"] == Counter(dump.runs()["run"])
    assert set(passes["replay"].values()) == {1}


def test_a_culprit_costs_a_report_a_few_more_replays(passes):
    inspector.report(CORPUS / "fault_masked")
    for_impact, for_outputs_to_withhold, for_tokens = 3, 1, 1
    assert passes == {"judge": {0: 1}, "replay": {0: for_impact + for_outputs_to_withhold + for_tokens}}


@pytest.mark.parametrize("order", [list, reversed])
def test_the_error_tables_of_all_runs_cost_one_pass_each(order, passes):
    dump = load("kv_cache")  # each run starts from the cache that the one before it left
    runs = dump.runs()["run"].tolist()
    for run in [*order(runs), *runs]:
        dump.errors(run)
    assert len(runs) > 2
    assert passes == {"judge": Counter(runs), "replay": Counter(runs)}


def test_kept_results_are_those_of_their_own_policy(copy_of):
    dump = plant(copy_of("cnn"), "aten__softmax_default", lambda x: x * 1.01)
    verdicts = [dump.diagnose(allowed=allowed).verdict for allowed in (None, 0.1, None)]
    assert verdicts == ["faulty", "healthy", "faulty"]
