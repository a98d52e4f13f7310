"""Tells a language model's prefill, which takes many tokens at once, from its decode steps, which take one."""

import math
from dataclasses import dataclass

from inspector.exceptions import option
from inspector.ir.language import LanguageModel, language_model
from inspector.ir.recording import Recording, Run

PREFILL, DECODE = "prefill", "decode"


@dataclass(frozen=True)
class Step:
    """A run of a language model. Without a graph, nothing is known of the `model`."""

    run: Run
    model: LanguageModel | None
    phase: str
    tokens: int | None


def language_steps(recording: Recording) -> list[Step]:
    models = {graph: language_model(graph) for graph in {run.graph for run in recording.runs}}
    found = ((run, models[run.graph] or _by_modules(recording, run)) for run in recording.runs)
    return [_step(recording, run, model) for run, model in found if model]


def _by_modules(recording: Recording, run: Run) -> LanguageModel | None:
    """A model that has no export shows no operators to know it by. But a prompt's runs all have one form."""
    if run.graph is None or run.graph.has_dataflow or not recording.generated(run.number):
        return None
    tokens, position, *_ = run.graph.inputs
    return LanguageModel(tokens, run.graph.specs[tokens].shape[1], position, output=0, has_cache=True)


def phases(recording: Recording) -> dict[int, str]:
    """By run, for the methods that have a cache."""
    if not any((model := language_model(graph)) and model.has_cache for graph in {run.graph for run in recording.runs}):
        return {}
    return {step.run.number: step.phase for step in language_steps(recording) if step.model and step.model.has_cache}


def phase_of(tokens: int) -> str:
    return DECODE if tokens == 1 else PREFILL


def counted_step(recording: Recording, run: Run, model: LanguageModel | None, tokens: int | None) -> Step:
    if tokens is not None:
        return Step(run, model, phase_of(tokens), tokens)
    if model and not model.has_cache:
        return Step(run, model, PREFILL, None)
    recording.doubt(
        f"{recording.name}: does not say how many tokens each run had, so the first run after loading is taken for the "
        f"prefill, and the others for decode steps; give the inputs with {option('inputs')}"
    )
    is_first = run.number == 0 or not math.isnan(run.load_ticks)
    return Step(run, model, PREFILL, None) if is_first else Step(run, model, DECODE, 1)


def _step(recording: Recording, run: Run, model: LanguageModel) -> Step:
    tokens = model.length if isinstance(model.length, int) else recording.sizes(run.number).get(model.length)
    return counted_step(recording, run, model, tokens)
