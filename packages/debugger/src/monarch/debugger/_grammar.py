"""Parse the console's commands and rank selections. Pure functions."""

from __future__ import annotations

import re
import sys
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby

_WORDS = {"l": "list", "h": "help", "?": "help", "a": "attach", "c": "continue", "q": "quit"}
_ACTOR = r"""(?:(?P<actor>"[^"]*"|'[^']*'|\S+)\s+)??"""
_ATTACH = re.compile(_ACTOR + r"(?P<rank>\d+)", re.ASCII)
_CAST = re.compile(
    _ACTOR + r"(?:ranks\s*\((?P<ranks>(?:[^()]|\([^()]*\))*)\)|(?P<bare>\*|\d+(?:,\d+)*)(?=\s))"
    r"\s*(?P<line>\S.*)"
)


class ParseError(ValueError):
    """The text is no command."""


@dataclass(frozen=True)
class Selection:
    """Ranks by number, or by coordinates that must all match. The default is every rank."""

    ranks: Container[int] = range(sys.maxsize)
    dims: Mapping[str, Container[int]] = field(default_factory=dict)

    def matches(self, rank: int, coords: Mapping[str, int]) -> bool:
        return rank in self.ranks and all(
            dim in coords and coords[dim] in wanted for dim, wanted in self.dims.items()
        )


@dataclass(frozen=True)
class Command:
    verb: str
    actor: str | None = None
    selection: Selection = Selection()
    line: str = ""


def parse(text: str) -> Command:
    word, rest = [*text.strip().split(None, 1), "", ""][:2]
    verb = _WORDS.get(word, word)
    if verb in ("list", "help", "continue", "quit"):
        if rest:
            raise ParseError(f"{verb} takes no argument")
        return Command(verb)
    if verb == "attach":
        if not (match := _ATTACH.fullmatch(rest)):
            raise ParseError("expected: attach [ACTOR] RANK")
        return Command(verb, _unquoted(match["actor"]), Selection({int(match["rank"])}))
    if verb == "cast":
        if not (match := _CAST.fullmatch(rest)):
            raise ParseError("expected: cast [ACTOR] ranks(SELECTION) COMMAND")
        selection = parse_selection(match["bare"] or match["ranks"])
        return Command(verb, _unquoted(match["actor"]), selection, match["line"])
    raise ParseError(f"there is no command {word!r}; `help` lists them")


def _unquoted(name: str | None) -> str | None:
    return name[1:-1] if name and name[0] == name[-1] and name[0] in "'\"" else name


def parse_selection(text: str) -> Selection:
    text = text.strip()
    if text == "*":
        return Selection()
    if "=" not in text:
        return Selection(_indices(text))
    dims = {}
    for part in re.split(r",(?![^()]*\))", text):
        dim, _, value = map(str.strip, part.partition("="))
        if not dim.isidentifier() or dim in dims:
            raise ParseError(
                f"expected a new DIM=INDEX, got {part.strip()!r}; write lists as (2,5)"
            )
        dims[dim] = _indices(value[1:-1] if value[:1] + value[-1:] == "()" else value)
    return Selection(dims=dims)


def _indices(text: str) -> Container[int]:
    if re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", text):
        return {int(part) for part in text.split(",")}
    if match := re.fullmatch(r"\s*(\d*)\s*:\s*(\d*)\s*(?::\s*(\d*)\s*)?", text):
        start, stop, step = match.groups()
        if int(step or 1) > 0:
            return range(int(start or 0), int(stop or sys.maxsize), int(step or 1))
    raise ParseError(f"expected N, N,N,... or START:STOP[:STEP] with no negatives, got {text!r}")


def describe_ranks(ranks: Iterable[int]) -> str:
    """Write ranks as "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(set(ranks))
    runs = [[r for _, r in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    text = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank{'s' * (len(ordered) > 1)} {text}"
