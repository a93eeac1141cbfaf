"""The terminal: notices and progress on stderr, and a user's mistake as one line with an exit code."""

import io
import os
import re
import sys
import time
from collections.abc import Callable
from typing import TextIO

from plaincap.data.errors import INPUT_ERRORS

CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
CLEAR_LINE = "\r\x1b[K"
COLUMNS = 100  # that a line of progress fits in


# torch reports a lack of memory as a RuntimeError: on a GPU, on a CPU under Unix and Windows, and from C++ libraries.
NO_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "not enough memory", "bad_alloc")


def printable(text: str) -> str:
    """Spell out control characters, so that a file name or a caption cannot drive the terminal."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def spreadsheet_text(cell: str) -> str:
    """A CSV cell that a spreadsheet would run as a formula gets an apostrophe in front."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return "'" + cell if is_formula else cell


def say(text: str) -> None:
    """A line on stderr from whichever process calls it."""
    start = CLEAR_LINE if sys.stderr.isatty() else ""  # a progress line may be showing
    print(start + printable(text), file=sys.stderr, flush=True)


def emit(text: str, file: TextIO | None = None) -> None:
    """Results, to an open file or to stdout, at once. A write that fails names its file."""
    file = file or sys.stdout
    try:
        print(text, end="", file=file, flush=True)
    except OSError as error:
        # What is still in the buffer would fail again when the file is closed.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), file.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise OSError(f"{file.name}: not written to its end ({error.strerror}); mend that and run again") from error


def is_first_rank() -> bool:
    """torchrun starts one process for each GPU, and numbers them from 0: a process's number is its rank."""
    return os.environ.get("RANK", "0") == "0"


def notice(text: str) -> None:
    """A line that every rank would say, said once."""
    if is_first_rank():
        say(text)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


class Progress:
    """A line with rate and time left, redrawn on a terminal and logged every 30 s. A `total` of 0 is unknown."""

    def __init__(self, unit: str, total: int, done: int = 0) -> None:
        self.unit = unit
        self.total = total
        self.first = done  # what an earlier run did says nothing of the rate
        self.start = time.monotonic()
        self.shown = self.start

    def update(self, done: int, text: str) -> None:
        now = time.monotonic()
        on_terminal = sys.stderr.isatty()
        pause = 0.5 if on_terminal else 30
        if now - self.shown < pause or done <= self.first or not is_first_rank():
            return
        self.shown = now

        rate = (done - self.first) / (now - self.start)
        speed = f"{rate:.1f} {self.unit}/s" if rate >= 1 else f"{rate:.2g} {self.unit}/s"
        figures = f" | {done:,} | {speed}"
        if self.total:
            left = duration((self.total - done) / rate)
            figures = f" | {done / self.total:.0%} | {speed} | {left} left"
        line = printable(text)[: COLUMNS - len(figures)] + figures
        if on_terminal:
            print(CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)

    def clear(self) -> None:
        """Take the line off a terminal, if it has been shown."""
        if self.shown > self.start and sys.stderr.isatty():
            print(CLEAR_LINE, end="", file=sys.stderr, flush=True)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error, or one that caused it, is a lack of memory."""
    while error is not None:
        if isinstance(error, MemoryError):
            return True
        if isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in NO_MEMORY):
            return True
        error = error.__cause__
    return False


def guarded(job: Callable[[], int], memory_advice: str = "", mistakes: tuple[type, ...] = INPUT_ERRORS) -> int:
    """Run a script's body and return its exit code.

    A user's mistake is one line, unless PLAINCAP_DEBUG=1 is set. Any other exception keeps its traceback.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a caption may hold letters that the terminal lacks
    try:
        return job()
    except KeyboardInterrupt:
        say("interrupted")
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        return 141  # the shell's code for SIGPIPE
    except Exception as error:
        if os.environ.get("PLAINCAP_DEBUG"):
            raise
        if is_out_of_memory(error):
            say(f"error: out of memory. {memory_advice}")
            return 1
        if isinstance(error, FloatingPointError):  # a run that diverged
            say(f"error: {error}")
            return 1
        if isinstance(error, mistakes):
            say(f"error: {error}")
            return 2
        raise
