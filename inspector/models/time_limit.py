"""Interrupts work that takes too long, as Ctrl-C would."""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


class TimeIsUp(BaseException):
    """It is no Exception, so that a target's own `except Exception` lets it through."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises TimeIsUp within the block. Native code that neither returns nor waits cannot be interrupted."""
    thread = threading.get_ident()
    # Only a signal ends a wait, and only the main thread gets those. SIGALRM is left to the user's own timers.
    can_signal = threading.current_thread() is threading.main_thread() and hasattr(signal, "pthread_kill")

    def interrupt() -> None:
        if can_signal:
            signal.pthread_kill(thread, signal.SIGUSR2)
        else:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(TimeIsUp))

    handler = signal.signal(signal.SIGUSR2, _give_up) if can_signal else None
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), interrupt)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        try:
            timer.cancel()
            timer.join()
        finally:
            if can_signal:
                signal.signal(signal.SIGUSR2, handler or signal.SIG_DFL)


def _give_up(*_: object) -> NoReturn:
    raise TimeIsUp
