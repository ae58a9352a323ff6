"""What reaches a run from the terminal that started it: signals, and the loss of its output."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Windows has no hang-up, and no signal for a closed pipe.
HANGUP = getattr(signal, "SIGHUP", signal.SIGTERM)
CLOSED_PIPE = getattr(signal, "SIGPIPE", signal.SIGTERM)


class Messages:
    """Standard error as a file that never raises, so that a message that cannot be shown does not cost the run."""

    def __init__(self) -> None:
        self.stream = sys.stderr
        self.encoding = getattr(self.stream, "encoding", None)
        self.pipe_closed = False

    def write(self, text: str) -> int:
        if self.stream is not None:
            try:
                self.stream.write(text)
                self.stream.flush()
            except OSError as error:
                self.pipe_closed |= isinstance(error, BrokenPipeError)
        return len(text)

    def flush(self) -> None:
        """Every write is flushed already."""

    def isatty(self) -> bool:
        return self.stream is not None and self.stream.isatty()


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C, SIGTERM and SIGHUP until the step ends. A second Ctrl-C acts at once."""
    received: list[int] = []

    def collect(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = {signal.SIGINT, signal.SIGTERM}
    if signal.getsignal(HANGUP) != signal.SIG_IGN:  # Under nohup, the run is meant to outlive its terminal.
        numbers.add(HANGUP)
    on_main_thread = threading.current_thread() is threading.main_thread()  # The only one that may set handlers.
    previous = {number: signal.signal(number, collect) for number in numbers if on_main_thread}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
