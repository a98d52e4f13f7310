"""The script of a `Worker`. It reads pickled requests, has a server answer them, and writes the pickled answers.

Its argument is the file that defines the class `Server`. Neither imports this package, which would slow the start.
"""

import os
import pickle
import runpy
import signal
import sys
from typing import Any


def serve(server_file: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches us too, but the parent decides whether we stop
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # runtimes print too
    server = runpy.run_path(server_file)["Server"]()
    while True:
        name, *arguments = pickle.load(sys.stdin.buffer)
        answer: tuple[Any, str | None]
        try:
            answer = getattr(server, name)(*arguments), None
        except Exception as error:
            answer = None, str(error).strip()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
