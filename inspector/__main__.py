"""The `inspector` command as a process."""

import gc
import sys
import traceback


def run() -> None:
    # Importing pandas and torch makes a million objects that live to the end, and collecting passes over each.
    gc.set_threshold(200_000)
    from inspector.cli.main import main

    try:
        status = main()
    except Exception:  # a bug of ours keeps its traceback, but Python's status for it is that of a finding
        traceback.print_exc()
        status = 2
    gc.freeze()  # spares the pass at exit
    sys.exit(status)


if __name__ == "__main__":
    run()
