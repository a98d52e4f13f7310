"""A script that is sent a folder and inputs, and runs the folder's model.pte. With no inputs, it writes the timings."""

import contextlib
import os
import pickle
import sys
import time
from importlib import import_module

_OPTIONAL_KERNELS = ("executorch.kernels.quantized", "executorch.extension.llm.custom_ops.custom_ops")


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the runtime prints too
    runtime = import_module("executorch.runtime")
    for name in _OPTIONAL_KERNELS:
        with contextlib.suppress(Exception):  # not every build has them
            import_module(name)
    program = method = last_folder = None
    while True:
        folder, inputs = pickle.load(sys.stdin.buffer)
        if folder != last_folder:
            program, method, last_folder = None, None, folder
        answer: tuple[object, int, str | None] = None, 0, None
        try:
            if inputs is not None:
                program = program or runtime.Runtime.get().load_program(folder / "model.pte", enable_etdump=True)
                method = method or program.load_method("forward")
                start = time.perf_counter_ns()
                answer = method.execute(inputs), time.perf_counter_ns() - start, None
            elif program and method:
                program.write_etdump_result_to_file(str(folder / "model.etdp"), str(folder / "debug.bin"))
        except RuntimeError as error:
            answer = None, 0, str(error).strip()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
