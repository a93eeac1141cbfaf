"""The terminal: notices and progress on stderr, and a user's mistake as one line with an exit code."""

import io
import os
import re
import sys
import time
from collections.abc import Callable

CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that a file name or a caption cannot drive the terminal."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def spreadsheet_text(cell: str) -> str:
    """A CSV cell that a spreadsheet would run as a formula gets an apostrophe in front."""
    return "'" + cell if cell.lstrip()[:1] in ("=", "+", "-", "@") or cell[:1] in ("\t", "\r") else cell


def say(text: str) -> None:
    """A line on stderr from whichever rank calls it."""
    print(("\r\x1b[K" if sys.stderr.isatty() else "") + printable(text), file=sys.stderr, flush=True)


def notice(text: str) -> None:
    """A line that every rank would say, said once."""
    if os.environ.get("RANK", "0") == "0":
        say(text)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Progress:
    """One line with rate and time left, redrawn on a terminal and printed every 30 s into a log."""

    def __init__(self, unit: str, total: int, done: int = 0) -> None:
        self.unit, self.total, self.first = unit, total, done
        self.start = self.shown = time.monotonic()

    def update(self, done: int, text: str) -> None:
        now, live = time.monotonic(), sys.stderr.isatty()
        if now - self.shown < (0.5 if live else 30) or done <= self.first or os.environ.get("RANK", "0") != "0":
            return
        self.shown, rate = now, (done - self.first) / (now - self.start)
        left = duration((self.total - done) / rate)
        line = f"{text} | {done / self.total:.0%} | {rate:.1f} {self.unit}/s | {left} left"
        print(f"\r\x1b[K{line}" if live else line, end="" if live else "\n", file=sys.stderr, flush=True)


def guarded(job: Callable[[], int], memory_advice: str = "") -> int:
    """Run a script's body and return its exit code.

    Throughout the project a user's mistake is a ValueError, an OSError or an ImportError whose message names the
    file, the cause and the remedy. Set PLAINCAP_DEBUG=1 to see the traceback as well.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a caption may hold letters that the terminal lacks
    try:
        return job()
    except KeyboardInterrupt:
        say("interrupted")
        return 130
    except Exception as error:
        if os.environ.get("PLAINCAP_DEBUG"):
            raise
        if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "out of memory" in str(error)):
            say(f"error: out of memory. {memory_advice}")
            return 1
        if not isinstance(error, ValueError | OSError | ImportError | FloatingPointError):
            raise
        say(f"error: {error}")
        return 1 if isinstance(error, FloatingPointError) else 2
