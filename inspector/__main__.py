"""The `inspector` command as a process."""

import gc
import sys


def run() -> None:
    # Importing pandas and torch makes a million objects that live to the end, and collecting passes over each.
    gc.set_threshold(200_000)
    from inspector.cli.main import main

    status = main()
    gc.freeze()  # spares the pass at exit
    sys.exit(status)


if __name__ == "__main__":
    run()
