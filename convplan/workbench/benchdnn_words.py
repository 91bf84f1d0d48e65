"""Splits the lines of a benchdnn list into options and problems."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convplan.workbench.problems import is_problem

_KEPT_OR_COMMENT = re.compile(r'("[^"]*"|(?<!\S)--\S*)|(?:#|//).*')
_WORD = re.compile(r'(?:"[^"]*"|\S)+')
_OPTION = re.compile(r"--[a-zA-Z]")
_NOTATION = re.compile(r"(?:(?:g|mb|[ioksdp][dhw])\d+_*){2}", re.IGNORECASE)


class Word(NamedTuple):
    line: int
    text: str


def is_option(text: str) -> bool:
    return bool(_OPTION.match(text))


def options_and_problems(lines: Sequence[str]) -> Iterator[Word]:
    """A list's options and problems, without its comments or any title above the first problem."""
    has_begun = False
    for words in _continued_lines(lines):
        if not has_begun:
            has_begun = any(is_problem(word.text) or _NOTATION.match(word.text) for word in words)
            if not has_begun and not any(is_option(word.text) for word in words):
                continue
        for are_options, group in itertools.groupby(words, lambda word: is_option(word.text)):
            run = list(group)
            yield from run if are_options else _problems(run)


def _continued_lines(lines: Sequence[str]) -> Iterator[list[Word]]:
    """The words of each line, and of the lines that a backslash joins to it."""
    words: list[tuple[int, list[str]]] = []  # each word's line number, and its pieces
    goes_on = False
    for number, line in enumerate(lines, 1):
        for text in _WORD.findall(_KEPT_OR_COMMENT.sub(r"\1", line)):
            piece = text.removesuffix("\\")
            if goes_on and words and not _starts_anew(piece, words[-1][1]):
                words[-1][1].append(piece)
            elif piece:
                words.append((number, [piece]))
            goes_on = text.endswith("\\")
        if words and (not goes_on or number == len(lines)):
            joined = (Word(start, "".join(pieces).strip(",;")) for start, pieces in words)
            yield [word for word in joined if word.text]
            words = []


def _starts_anew(text: str, before: list[str]) -> bool:
    """Whether `text` after a backslash is a new option or problem, which benchdnn would lose by joining it on."""
    if is_option(text):
        return True
    return _has_channels(text, "ic") and (is_option(before[0]) or _has_channels("".join(before), "ic"))


def _problems(words: list[Word]) -> list[Word]:
    """Read a run of words as several problems, or as one that was typed with spaces in it."""
    for key in ("ic", "oc"):
        if sum(_has_channels(word.text, key) for word in words) > 1:
            return words
    return [Word(words[0].line, " ".join(word.text for word in words))]


def _has_channels(text: str, key: str) -> bool:
    shape = text.lower().partition("n")[0]
    return bool(re.search(rf"(?<![a-z]){key}\d", shape))
