"""Tells a person at a terminal how far a long job has come."""

from __future__ import annotations

import sys


def show_progress(line: str, last: bool = False) -> None:
    """Print a line of progress. On a terminal it replaces the line before; elsewhere only the last is printed."""
    if sys.stderr and sys.stderr.isatty():
        print(f"\r{line}\033[K", end="\n" if last else "", file=sys.stderr, flush=True)
    elif last and sys.stderr:
        print(line, file=sys.stderr, flush=True)
