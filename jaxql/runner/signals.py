"""Turning signals into an event, because compiled code can stop only between chunks."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from jaxql.errors import Interrupted

STOP_SIGNALS = tuple(x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP"))


@contextlib.contextmanager
def stop_on_signals(remedy: str) -> Iterator[threading.Event]:
    """Yield an event that each of `STOP_SIGNALS` sets. After one, exiting raises `Interrupted`."""
    stop_event, received_signals, previous_handlers = threading.Event(), [], {}

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        received_signals.append(signal_number)
        stop_event.set()

    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            is_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
            if not is_nohup:
                previous_handlers[number] = signal.signal(number, handle_signal)
    try:
        yield stop_event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        if received_signals:
            raise Interrupted(f"stopped; {remedy}", received_signals[0]) from None
