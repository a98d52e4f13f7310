"""Makes one capture of those of a model's methods."""

from dataclasses import replace

from inspector.ir.trace import CPU
from inspector.runtimes.captures.capture import Capture, ModelTensors


def joined(methods: dict[str, Capture]) -> Capture:
    """Their runs follow one another. The files of each but the last go in a folder of its name."""
    *_, (main_name, main) = methods.items()
    tensors = ModelTensors(main.tensors().weights, [], [])
    whole = replace(main, runs=[], tensors=lambda: tensors, taps=0, notes=(), files={}, experiments=(), times=())
    for name, part in methods.items():
        own, first = part.tensors(), len(whole.runs)
        tensors.inputs.extend(own.inputs[: len(part.runs)])
        tensors.expected.extend(own.expected[: len(part.runs)])
        tensors.float_outputs.extend(own.float_outputs[: len(part.runs)])
        tensors.generated.update({first + run: step for run, step in own.generated.items()})
        if name != main_name:
            tensors.method_weights[name] = own.weights
        folder = "" if name == main_name else f"{name}/"
        whole = replace(
            whole,
            backend=part.backend if whole.backend == CPU else whole.backend,
            runs=[*whole.runs, *(replace(run, method=name) for run in part.runs)],
            taps=whole.taps + part.taps,
            measured=whole.measured or part.measured,
            notes=tuple(dict.fromkeys([*whole.notes, *part.notes])),
            files=whole.files | {folder + file: source for file, source in part.files.items()},
            experiments=(*whole.experiments, *(replace(one, run=first + one.run) for one in part.experiments)),
            times=(*whole.times, *(times.from_run(first) for times in part.times)),
        )
    return whole
