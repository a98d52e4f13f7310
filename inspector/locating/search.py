"""Captures a model with more and more telling taps, until each fault is pinned to one module or one fused group.

The plain run comes first, and has the last word: a capture takes its place only if it shows the fault too.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from inspector.accuracy.judging.policy import Allowed, Precision
from inspector.accuracy.judging.verdict import SPOILT
from inspector.ir.arithmetic import Arithmetic, Basis, Quantizes
from inspector.ir.graph import Graph
from inspector.ir.unknown import Need
from inspector.locating.budget import Budget, OutOfTimeError
from inspector.locating.known_answers import measure_arithmetic
from inspector.locating.step import TIGHT, Outcome, Step
from inspector.locating.taps import inner_taps, layer_taps, module_borders
from inspector.models.model import Deployment, Model
from inspector.models.running import capture_with_taps
from inspector.render.text import counted
from inspector.runtimes.captures.capture import Capture
from inspector.targets.runner import TargetError

# Each capture costs a lowering, so a search for a fused group ends after so many.
_MOST_CAPTURES, _MOST_RETAPS = 24, 3


@dataclass(frozen=True)
class Located:
    best: Step  # the most telling capture
    notes: list[str]


class Search:
    def __init__(
        self,
        deployment: Deployment,
        budget: Budget,
        allowed: Allowed,
        precision: Precision,
        made: Callable[[Capture], None],
    ) -> None:
        """`made` is told of each capture."""
        self._deployment, self._budget, self._policy, self._made = deployment, budget, (allowed, precision), made
        self._graph = deployment.model.graph if deployment.model else Graph()
        self._layers = layer_taps(self._graph)
        self._measured: Arithmetic | None = None
        self._has_tried_to_measure = False
        self._count = 0
        self._notes: list[str] = []
        self._refusals: list[str] = []
        # A whole deep model is slow to judge, and need not be if cheap taps find the fault.
        self._always_taps = bool(deployment.model and deployment.model.is_cheap_to_tap)
        self._plain = self._step(deployment.first, (), measures=not (self._always_taps and self._layers))

    def run(self) -> Located:
        best = plain = self._plain
        if not plain.failure and (self._always_taps or not plain.leaves_no_doubt):
            plain, best = self._by_taps(plain)
            is_open = best is plain or best.outcome is Outcome.UNJUDGED
            has_only_modules = self._deployment.model is None and plain.has_a_stray_element
            if is_open and (plain.outcome is not Outcome.CLEAR or has_only_modules):
                best = self._by_modules(plain) or best
        was_narrowed = self._count > 1 + len(self._refusals) and not self._budget.missed
        if best is plain and was_narrowed and not _is_pinned(plain):
            self._notes.append("The fault vanishes with every set of taps that was tried, so it was not narrowed.")
        if self._refusals:
            self._notes.append(f"Some taps could not be used, because {self._refusals[0]}.")
        return Located(best, self._notes)

    def _by_taps(self, plain: Step) -> tuple[Step, Step]:
        """Returns the plain run, judged by what is then known of the target's arithmetic, and the best capture."""
        if not self._layers:
            return plain, self._split(plain)
        tapped = self._with_truthful_taps(plain)
        plain = self._in_measured_arithmetic(plain)
        change = tapped.distance_from(plain) if tapped else 0.0

        if tapped and tapped.outcome is Outcome.FOUND:
            return plain, self._split(self._noting_change(tapped, change))
        plain = self._measuring(plain)
        taps_may_hide_a_fault = tapped is None or change > 0 or plain.outcome is Outcome.FOUND
        if taps_may_hide_a_fault and not plain.leaves_no_doubt and (found := self._with_fewer_taps(plain)):
            best = self._split(found)
            if tapped and best is not plain:
                self._notes.append("The fault vanishes with a tap between these layers, so it needs them to be fused.")
            return plain, best
        if tapped and _speaks_for(tapped, plain):
            return plain, self._noting_change(tapped, change)
        if tapped and plain.outcome is Outcome.UNJUDGED and _amplifies_rounding(plain):
            return plain, _with_doubt(tapped, change)
        return plain, plain

    def _with_truthful_taps(self, plain: Step) -> Step | None:
        """Taps each layer, but for those that then show a fault which the plain run cannot have.

        Such a tap lies, or has itself led the target astray. None if no taps are left that can be trusted.
        """
        count, tapped = len(self._layers), self._tapped(self._layers)
        for _ in range(_MOST_RETAPS):
            absent = tapped.faults_absent_from(plain) if tapped else set()
            if not (tapped and absent):
                break
            # If the plain run is sound, the other wrong taps are no more to be trusted.
            doubted = [group for group in tapped.groups if group.values & absent or plain.outcome is Outcome.CLEAR]
            wrong = {name for group in doubted for name in group.values}
            layers, self._layers = self._layers, [name for name in self._layers if name not in wrong]
            tapped = self._tapped(self._layers) if self._layers and self._layers != layers else None
        else:
            tapped = None if tapped and tapped.faults_absent_from(plain) else tapped
        if dropped := count - len(self._layers):
            self._notes.append(f"{counted(dropped, 'tap')} showed a fault that the run without taps does not have.")
        return tapped

    def _noting_change(self, tapped: Step, change: float) -> Step:
        if change > TIGHT:
            self._notes.append(f"Taps change what the target computes: an output moves by {change:.2g}.")
        return tapped

    def _with_fewer_taps(self, plain: Step) -> Step | None:
        """A fault may need layers to be fused, which a tap between them prevents; or the target may refuse a tap.

        Any two neighbours stay together with one of the two sets of every second tap.
        """
        for taps in (self._layers[::2], self._layers[1::2]):
            if step := self._showing_a_fault(taps):
                return self._bisected(step)
        # If the plain run had no export, it may be the export that loses the fault. Then modules tell sooner.
        if plain.outcome is Outcome.FOUND and self._deployment.by_modules is None:
            return self._bisected(plain)
        return None

    def _bisected(self, best: Step) -> Step:
        """Taps ever smaller parts of the first faulty group, and keeps each part with which the fault stays."""
        untapped = self._untapped(best)
        size = len(untapped) // 2
        while size and self._count < _MOST_CAPTURES:
            parts = (untapped[start : start + size] for start in range(0, len(untapped), size))
            steps = (self._showing_a_fault(best.taps.union(part)) for part in parts)
            if step := next(filter(None, steps), None):
                best, untapped = step, self._untapped(step)
                size = len(untapped) // 2
            else:
                size //= 2
        return best

    def _untapped(self, step: Step) -> list[str]:
        suspects = step.groups[0].values - step.taps if step.groups else frozenset()
        return [name for name in self._layers if name in suspects]

    def _split(self, best: Step) -> Step:
        """Taps inside each faulty group that spans modules, so that a sound neighbour is not named with the culprit.

        If the faults do not stay, a group of many modules is parted at one border at a time, for as long as they do.
        """
        suspects = {name for group in best.groups if group.layers > 1 for name in group.values}
        inner = set(inner_taps(self._graph, suspects)) - best.taps - set(self._layers)
        if not inner:
            return best
        if (step := self._showing_a_fault(best.taps | inner)) and _has_the_faults_of(step, best):
            return step
        for name in reversed(module_borders(self._graph, inner)):
            if any(name in group.values and not group.is_pinned for group in best.groups):
                step = self._showing_a_fault(best.taps | {name})
                best = step if step and _has_the_faults_of(step, best) else best
        return best

    def _by_modules(self, plain: Step) -> Step | None:
        captures = self._deployment.by_modules() if self._deployment.by_modules else None
        with suppress(OutOfTimeError):
            while captures and self._budget.start("watching modules") and (capture := next(captures, None)):
                step = self._usable(self._step(capture, ()))
                if step and (step.outcome is Outcome.FOUND or _speaks_for(step, plain)):
                    return step
        return None

    def _showing_a_fault(self, taps: Collection[str]) -> Step | None:
        if self._count >= _MOST_CAPTURES or not taps:
            return None
        step = self._tapped(taps)
        is_found = step and step.outcome is Outcome.FOUND
        return step if step and is_found and not step.faults_absent_from(self._plain) else None

    def _tapped(self, taps: Collection[str]) -> Step | None:
        """None if the target cannot compile or run the program with these taps."""
        assert self._deployment.model is not None
        work = f"capture {self._count + 1}, with {counted(len(taps), 'tap')}"
        try:
            capture = capture_with_taps(self._deployment.model, self._deployment.target, taps, self._budget.start(work))
            if any(run.failure for run in capture.runs):
                self._budget.check(work)
        except OutOfTimeError:
            return None
        except TargetError as error:
            self._count += 1
            self._refusals.append(error.reason)
            return None
        return self._usable(self._step(replace(capture, notes=self._plain.capture.notes), taps))

    def _usable(self, step: Step) -> Step | None:
        if step.failure:
            self._refusals.append(step.failure)
            return None
        return step

    def _step(self, capture: Capture, taps: Collection[str], measures: bool = True) -> Step:
        self._count += 1
        self._made(capture)
        step = Step(capture, frozenset(taps), *self._policy)
        return self._measuring(step) if measures else step

    def _measuring(self, step: Step) -> Step:
        if self._measured is None and self._deployment.model and not step.failure and step.turns_on_arithmetic:
            self._measured = self._measure(self._deployment.model, step)
        return self._in_measured_arithmetic(step)

    def _measure(self, model: Model, step: Step) -> Arithmetic | None:
        """A target may take only the user's model. Then its layers can show if it quantizes, or has full precision."""
        if not self._has_tried_to_measure:
            self._has_tried_to_measure = True
            with suppress(OutOfTimeError):
                pace = self._budget.start("measuring the target's arithmetic")
                if measured := measure_arithmetic(model, self._deployment.target, step.arithmetic, pace):
                    return measured
        if step.has_quantized_results:
            return replace(step.arithmetic, basis=Basis.MEASURED, narrow_type=None, quantizes=Quantizes.EVERYTHING)
        if step.arithmetic.basis is Basis.UNKNOWN and step.has_exact_products:
            return replace(step.arithmetic, basis=Basis.MEASURED, narrow_type=None)
        return None

    def _in_measured_arithmetic(self, step: Step) -> Step:
        if step.capture.measured == self._measured:
            return step
        return replace(step, capture=replace(step.capture, measured=self._measured))


def _speaks_for(step: Step, plain: Step) -> bool:
    """Whether a capture with no fault may stand for the plain run."""
    if plain.outcome is Outcome.UNJUDGED:
        # What is left unchecked is not cleared by a run that gave other outputs. Random ones need no check.
        # Layers that amplify their rounding also amplify what a tap changes, so those only need to be near.
        near = SPOILT if _amplifies_rounding(plain) else TIGHT
        is_only_random = plain.findings.draws and not plain.findings.gaps
        return bool(is_only_random) or step.distance_from(plain) <= near
    return plain.outcome is Outcome.CLEAR


def _amplifies_rounding(step: Step) -> bool:
    return set(step.findings.needs.values()) == {Need.TAPS}


def _with_doubt(tapped: Step, change: float) -> Step:
    """The tapped capture still shows that each layer is sound by itself, though it cannot make the verdict healthy."""
    doubt = (
        f"the outputs without taps, which are off these by {change:.2g}. The model amplifies rounding enough to do "
        "that, but so would a fault in layers that only fuse without taps"
    )
    runs = [replace(run, unchecked=(*run.unchecked, doubt)) for run in tapped.capture.runs]
    return replace(tapped, capture=replace(tapped.capture, runs=runs))


def _has_the_faults_of(step: Step, earlier: Step) -> bool:
    return all(any(not new.values.isdisjoint(old.values) for new in step.groups) for old in earlier.groups)


def _is_pinned(step: Step) -> bool:
    return step.outcome is not Outcome.FOUND or (bool(step.groups) and all(group.layers == 1 for group in step.groups))
