"""The console's commands and rank selections."""

import pytest

from monarch.debugger._grammar import ParseError, describe_ranks, parse

MESH = {rank: {"hosts": rank // 4, "gpus": rank % 4} for rank in range(8)}


@pytest.mark.parametrize(
    ("text", "actor", "ranks", "line"),
    [
        ("cast a ranks(3) n", "a", [3], "n"),
        ("cast ranks(1, 4,6) p f(1) + g(2)", None, [1, 4, 6], "p f(1) + g(2)"),
        ("cast a ranks(1:6:2) n", "a", [1, 3, 5], "n"),
        ("cast a ranks(:2) n", "a", [0, 1], "n"),
        ("cast a ranks(6:) n", "a", [6, 7], "n"),
        ("cast a ranks(::4) n", "a", [0, 4], "n"),
        ("cast a ranks(hosts=1, gpus=(0, 3)) n", "a", [4, 7], "n"),
        ("cast a ranks(gpus=2:) n", "a", [2, 3, 6, 7], "n"),
        ("cast a ranks(other=0) n", "a", [], "n"),
        ("cast 'my actor' ranks(0) p ranks(1) ", "my actor", [0], "p ranks(1)"),
        ("cast 0,2 b 10", None, [0, 2], "b 10"),
        ("cast * n", None, list(MESH), "n"),
        ("attach a 5", "a", [5], ""),
        ("a 5", None, [5], ""),
    ],
)
def test_selections(text, actor, ranks, line):
    command = parse(text)
    chosen = [rank for rank, coords in MESH.items() if command.selection.matches(rank, coords)]
    assert (command.actor, chosen, command.line) == (actor, ranks, line)


def test_abbreviations():
    assert [parse(letter).verb for letter in "lhcq"] == ["list", "help", "continue", "quit"]


@pytest.mark.parametrize(
    "text",
    [
        *("attach", "attach a", "attach a -1", "list all", "step", "cast a ranks(0)"),
        *(f"cast a ranks({s}) n" for s in ("", "-1", "1:2:0", "1,", "a=", "a=1,2", "a=1,a=2")),
    ],
)
def test_bad_input(text):
    with pytest.raises(ParseError):
        parse(text)


def test_ranks_are_written_as_runs():
    assert describe_ranks([5, 0, 1, 2]) == "ranks 0-2, 5"
    assert describe_ranks([3]) == "rank 3"
