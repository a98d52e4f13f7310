"""Whether a new build is better or worse, in accuracy and in memory."""

import pytest
from cases import CORPUS, LANGUAGE, QUANTIZED

import inspector

TROUBLED, KEPT = QUANTIZED / "troubled", QUANTIZED / "troubled_kept"


def test_following_our_advice_passes_and_undoing_it_does_not():
    better, worse = inspector.diff(TROUBLED, KEPT), inspector.diff(KEPT, TROUBLED)
    assert (better.verdict, better.accuracy["status"].item()) == ("passed", "closer")
    assert (worse.verdict, worse.accuracy["status"].item()) == ("regressed", "further")
    assert better.accuracy[["baseline", "candidate"]].iloc[0].tolist() == pytest.approx([0.0677, 0.005], rel=0.01)


def test_a_stated_limit_still_holds_the_builds_to_each_other():
    assert inspector.diff(TROUBLED, KEPT, max_error=0.01).verdict == "regressed"


def test_a_quantizer_loosens_only_what_follows_it():
    allowed = inspector.diff(LANGUAGE / "one_method", LANGUAGE / "one_method").errors.groupby("module")["allowed"].max()
    assert (allowed["embed"], allowed["head"]) == (1e-4, 5e-2)


def test_memory_is_gated_only_on_request(command):
    small, large = LANGUAGE / "transformers_cache", LANGUAGE / "wide_bound"
    loose = "--max-error", "1e9"
    assert inspector.diff(small, large).memory.set_index("kind")["change"]["arena"] > 1000
    status, out, _ = command("diff", small, large, *loose, "--max-memory-growth", "10%")
    assert status == 1
    assert "failed       memory" in out
    assert "failed       memory" not in command("diff", small, large, *loose)[1]
    assert inspector.diff(large, large, max_memory_growth=0).verdict == "passed"


def test_state_is_gated_apart_from_the_arena(command):
    stateless, stateful = LANGUAGE / "wide_bound", LANGUAGE / "transformers_cache"
    assert "state 0 B to 2.06 kB" in " ".join(command("diff", stateless, stateful)[1].split())
    assert "state" not in command("diff", stateless, stateless)[1]


def test_a_limit_on_memory_needs_both_programs():
    assert inspector.diff(CORPUS / "cnn", CORPUS / "cnn", max_memory_growth=0.1).verdict == "inconclusive"
