"""Compiles a regular expression to the deterministic automaton that patterns.hpp runs.

A state of it is a list of the states of Thompson's automaton, in the order in which a backtracking
search would try them. A match cuts off the states after it, so the last match is that search's.
"""

from dataclasses import dataclass

import numpy as np

from glowbridge.text.tokenizer import unicode_data
from glowbridge.text.tokenizer.patterns import (
    Character,
    Choice,
    Pattern,
    Peek,
    Repeat,
    Series,
    Start,
    parse_pattern,
    refusal,
)
from glowbridge.text.tokenizer.tables import Tables

# The workspace has room for this many characters past a word, which a search reads to find its end.
LOOKAHEAD = 4

_MOST_STATES = 2000
_MOST_LOOPS = 32
_MATCH = 0  # the final state of Thompson's automaton


def search_stage(pattern: dict[str, str], action: str, tables: Tables) -> str:
    """Returns the C++ stage that applies `action` to the matches of a component's `pattern`."""
    (source,) = pattern.values()
    thompson = _Thompson(source)
    start = thompson.add(parse_pattern(pattern), _MATCH)
    class_of, classes = _character_classes(thompson.expressions())
    moves = _determinize(thompson, start, classes)
    loops = _looping_states(moves)
    if len(loops) > _MOST_LOOPS:
        raise refusal(source, f"over {_MOST_LOOPS} ways to repeat without matching")
    bits = {state: 1 << index for index, state in enumerate(sorted(loops))}
    automaton = tables.record(
        "Pattern",
        "Automaton",
        tables.ranges("PatternClasses", class_of),
        len(classes),
        tables.array("PatternMoves", "uint16_t", (entry for row in moves for entry in row)),
        tables.array("PatternLoops", "uint32_t", (bits.get(s, 0) for s in range(len(moves)))),
    )
    return f"Search<{automaton}, {action}>"


@dataclass
class _State:
    test: Character | Peek | Start | None
    following: list[int]  # in order of preference


class _Thompson:
    """A nondeterministic automaton, which is built from its end."""

    def __init__(self, source: str) -> None:
        self.source, self._states = source, [_State(None, [])]

    def add(self, pattern: Pattern, then: int) -> int:
        """Returns a state that matches `pattern`, and goes on to the state `then`."""
        match pattern:
            case Series(parts):
                for part in reversed(parts):
                    then = self.add(part, then)
                return then
            case Choice(options):
                return self._new(None, [self.add(option, then) for option in options])
            case Repeat():
                return self._add_repeat(pattern, then)
        return self._new(pattern, [then])

    def expressions(self) -> list[str]:
        tests = (state.test for state in self._states)
        return sorted({test.expression for test in tests if isinstance(test, Character | Peek)})

    def step(
        self, states: tuple[int, ...], matching: frozenset[str], *, at_start: bool
    ) -> tuple[tuple[int, ...], bool]:
        """The states after a character in the classes `matching`, and if a match ends before it."""
        pending, seen, after = list(reversed(states)), set(), []
        while pending and pending[-1] != _MATCH:
            index = pending.pop()
            if index in seen:
                continue
            seen.add(index)
            state = self._states[index]
            match state.test:
                case Character(expression):
                    after += state.following if expression in matching else []
                case Peek(expression, expected) if (expression in matching) != expected:
                    pass
                case Start() if not at_start:
                    pass
                case _:
                    pending += reversed(state.following)
        return tuple(dict.fromkeys(after)), bool(pending)

    def _add_repeat(self, repeat: Repeat, then: int) -> int:
        order = -1 if repeat.lazy else 1
        if repeat.most is None:
            rest = self._new(None, [])
            self._states[rest].following = [self.add(repeat.body, rest), then][::order]
        else:
            rest = then
            for _ in range(repeat.most - repeat.least):
                rest = self._new(None, [self.add(repeat.body, rest), then][::order])
        for _ in range(repeat.least):
            rest = self.add(repeat.body, rest)
        return rest

    def _new(self, test: Character | Peek | Start | None, following: list[int]) -> int:
        if len(self._states) == _MOST_STATES:
            raise refusal(self.source, f"over {_MOST_STATES} states")
        self._states.append(_State(test, following))
        return len(self._states) - 1


def _character_classes(expressions: list[str]) -> tuple[list[int], list[frozenset[str]]]:
    """Groups the characters that match the same expressions.

    Returns each character's class, and each class's expressions. Class 0 is the end of the text.
    """
    masks = [unicode_data.matches(expression) for expression in expressions]
    class_of = np.zeros(len(unicode_data.POINTS), np.int64)
    for mask in masks:
        _, examples, class_of = np.unique(2 * class_of + mask, True, True)
    classes = [
        frozenset(e for e, mask in zip(expressions, masks, strict=True) if mask[example])
        for example in examples
    ]
    return (class_of + 1).tolist(), [frozenset(), *classes]


def _determinize(thompson: _Thompson, start: int, classes: list[frozenset[str]]) -> list[list[int]]:
    """Returns the rows of `Automaton::moves`. The first three states are those that it names."""
    states: list[tuple[tuple[int, ...], bool]] = [((), False), ((start,), False), ((start,), True)]
    numbers, moves = {state: number for number, state in enumerate(states)}, []
    for members, at_start in states:
        row = []
        for matching in classes:
            after, matched = thompson.step(members, matching, at_start=at_start)
            number = numbers.setdefault((after, False), len(states))
            if number == len(states):
                states.append((after, False))
            row.append(2 * number + matched)
        moves.append(row)
        if len(states) > _MOST_STATES:
            raise refusal(thompson.source, f"over {_MOST_STATES} states")
    return moves


def _looping_states(moves: list[list[int]]) -> set[int]:
    """The states on, or between, the cycles in which no match ends."""
    following = [{entry // 2 for entry in row if entry % 2 == 0} for row in moves]
    states = set(range(1, len(moves)))
    while True:
        reached = set().union(*(following[state] for state in states))
        kept = {state for state in states & reached if following[state] & states}
        if kept == states:
            return states
        states = kept
