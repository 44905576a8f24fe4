"""Convert SIGTERM, Ctrl-C and a deadline into a stop request, which the loop checks between steps."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

# SIGBREAK is Windows' Ctrl-Break, the one signal that another process can send there.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]


@dataclass
class StopRequest:
    deadline: float  # on the monotonic clock
    signal: int = 0
    interrupt_count: int = 0

    def is_due(self) -> bool:
        return bool(self.signal) or time.monotonic() > self.deadline

    def handle_signal(self, signal_number: int, _frame: FrameType | None) -> None:
        self.interrupt_count += signal_number == signal.SIGINT
        # torchrun forwards a signal that the terminal has already delivered, which is not a second Ctrl-C.
        if self.interrupt_count > 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
            raise KeyboardInterrupt
        if not self.signal:
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to exit at once.\n")
        self.signal = signal_number


@contextmanager
def catch_stop_signals(deadline: float = math.inf) -> Iterator[StopRequest]:
    request = StopRequest(deadline)
    signals = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    previous_handlers = {
        signal_number: signal.signal(signal_number, request.handle_signal) for signal_number in signals
    }
    try:
        yield request
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
