"""Delays Ctrl-C until a training step has ended, so that the run can save it."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gramlet._errors import GramletError

NOTICE = b"\nSaving this step before stopping. Press Ctrl-C again to stop at once.\n"


@contextmanager
def delayed_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, and is raised at the end. A program's own handler is left alone."""
    pressed, usual = threading.Event(), signal.default_int_handler

    def on_first(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        pressed.set()
        with suppress(OSError):
            os.write(2, NOTICE)  # sys.stderr may be in the middle of a write

    is_ours = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) is usual
    )
    if is_ours:
        signal.signal(signal.SIGINT, on_first)
    try:
        yield pressed
    except Exception as error:  # a terminal sends Ctrl-C to torch's compiler too, which then fails
        if not pressed.is_set() or isinstance(error, GramletError | OSError):
            raise
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, usual)
    if pressed.is_set():
        raise KeyboardInterrupt
