"""Plants faults in a copy of a real capture, by changing one logged tensor in its buffer."""

import torch

import inspector
from inspector.dump import session_of
from inspector.runtimes.executorch.etdump.events import TensorRef, flatten
from inspector.runtimes.executorch.etdump.runs import run_outputs, run_steps
from inspector.runtimes.executorch.pairing.slots import output_slots


def plant(folder, node, change, run=0, output=0, iteration=0):
    """What follows the tensor was computed from the old one, so its readers become faulty too. An output that it is
    changes with it."""
    dump = inspector.load(folder)
    recording = session_of(dump).recording
    (ref,) = (
        slot.tensor
        for slot in output_slots(recording.pairing(run), run_steps(recording.dump, recording.rows[run]))
        if (slot.node.name, slot.output, slot.step.iteration) == (node, output, iteration)
    )
    old = dump.tensor(node, run, output=output, iteration=iteration)
    new = change(old.clone()).to(old.dtype).contiguous()
    returned = [one for one in flatten(run_outputs(recording.dump, recording.rows[run])) if isinstance(one, TensorRef)]
    copies = [one for one in returned if one.shape == ref.shape and torch.equal(recording.inflate(one), old)]
    for place in (ref, *copies):
        overwrite(folder, place, new)
    return inspector.load(folder)


def overwrite(folder, ref, tensor):
    with open(folder / "debug.bin", "r+b") as file:
        file.seek(ref.offset)
        file.write(tensor.view(-1).view(torch.uint8).numpy().tobytes())


def at(index, change):
    """A change to some elements only."""

    def apply(tensor):
        tensor[index] = change(tensor[index])
        return tensor

    return apply
