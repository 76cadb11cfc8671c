"""Interrupting the main thread, as Ctrl-C and Jupyter do."""

import signal
import threading
from contextlib import contextmanager

from tests.support import eventually


@contextmanager
def interrupted_when(condition, seconds=20):
    """Interrupt the block once `condition()` holds. The block must not be able to end before."""
    # A shell's background job inherits an ignored SIGINT, and then no interrupt would arrive.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    main = threading.main_thread().ident
    thread = threading.Thread(
        target=lambda: eventually(condition, seconds) and signal.pthread_kill(main, signal.SIGINT)
    )
    thread.start()
    try:
        yield
    finally:
        thread.join()
        signal.signal(signal.SIGINT, before)
