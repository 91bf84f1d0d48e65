"""Writes the formula of a `Size` as Python would spell it, such as `2 * (height // 2) + 1`."""

from __future__ import annotations

from convplan.codegen.ir.index import Index, Term


def in_words(expression: Index) -> str:
    parts = [_term_in_words(term, weight) for term, weight in expression.terms.items()]
    if expression.constant or not parts:
        parts.append(str(expression.constant))
    return " + ".join(parts).replace("+ -", "- ")


def _term_in_words(term: Term, weight: int) -> str:
    if term.operation == "size":
        name, step = term.label.name, term.label.multiple_of
        text, weight = (name, weight // step) if weight % step == 0 else (f"{name} // {step}", weight)
    elif term.operation in ("min", "max"):
        text = f"{term.operation}({', '.join(map(in_words, term.operands))})"
    else:
        symbol = {"mul": " * ", "div": " // ", "mod": " % "}[term.operation]
        text = symbol.join(map(_bracketed, map(in_words, term.operands)))
    return text if weight == 1 else f"{'-' if weight == -1 else f'{weight} * '}{_bracketed(text)}"


def _bracketed(text: str) -> str:
    return f"({text})" if " " in text or text.startswith("-") else text
