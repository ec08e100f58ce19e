"""The phones' hidden Markov models, from the four text files that CNTK keeps beside a model."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from graphmill_engine.core.node import Array
from graphmill_engine.support.errors import ModelError

LISTS = {"symbols": "SymListPath", "phones": "PhonePath", "states": "StateListPath", "transitions": "TransProbPath"}
"""Each list with the attribute that names its file, in the order of the lines of CNTK's configuration file."""
MOST_STATES = 3
_IMPOSSIBLE = 1e-10
Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Phones:
    """A row for each distinct model. One with fewer than `MOST_STATES` has states that nothing leads to.

    The probabilities are logarithms.
    """

    senones: Array
    """(phones, states)"""
    entering: Array
    """(phones, states)"""
    moving: Array
    """(phones, from, to)"""
    leaving: Array
    """(phones, states)"""
    skipping: Array
    """(phones,): the chance of taking no frame at all, as the short pause `sp` may."""
    symbols: Array
    """For each number that a lattice may use, the phone."""
    silence: int
    """The phone `sil`, or -1."""
    senone_count: int


def read_phones(lists: Mapping[str, str]) -> Phones:
    senones = {" ".join(words): index for index, (_, words) in enumerate(_lines(lists, "states"))}
    matrices = dict(_transitions(lists))
    models: dict[tuple[str, tuple[int, ...]], int] = {}
    phones: dict[str, int] = {}
    for number, words in _lines(lists, "phones"):
        with _at("phones", number):
            if len(words) < 3:
                raise ValueError("expected a phone, its transition matrix and its states")
            name, matrix, *states = words
            if name in phones:
                raise ValueError(f"{name[:80]!r} is listed twice")
            if (count := _find(matrices, matrix, "transitions")[0]) != len(states):
                raise ValueError(f"{name[:80]!r} has {len(states)} states, but its transition matrix has {count}")
            model = matrix, tuple(_find(senones, state, "states") for state in states)
            phones[name] = models.setdefault(model, len(models))
    chances = np.array([matrices[matrix][1] for matrix, _ in models])
    return Phones(
        senones=np.array([(states * MOST_STATES)[:MOST_STATES] for _, states in models]),
        entering=chances[:, 0, :-1],
        moving=chances[:, 1:, :-1],
        leaving=chances[:, 1:, -1],
        skipping=chances[:, 0, -1],
        symbols=np.array(list(_symbols(lists, phones)), np.int64),
        silence=phones.get("sil", -1),
        senone_count=max(senones.values()) + 1,
    )


def _transitions(lists: Mapping[str, str]) -> Iterator[tuple[str, tuple[int, Array]]]:
    """Each matrix's name, number of states and logarithms. Row 0 is the way in, and the last column the way out."""
    for number, (name, *words) in _lines(lists, "transitions"):
        with _at("transitions", number):
            if not words or words[0] not in ("1", "2", "3"):
                raise ValueError(f"expected a name, and then a number of states from 1 to {MOST_STATES}")
            count = int(words[0])
            if len(words) - 1 != (count + 1) ** 2:
                raise ValueError(f"expected {(count + 1) ** 2} probabilities, but got {len(words) - 1}")
            logarithms = np.reshape([_logarithm(word) for word in words[1:]], (count + 1, count + 1))
        padded = np.full((MOST_STATES + 1, MOST_STATES + 1), -np.inf)
        padded[: count + 1, :count], padded[: count + 1, -1] = logarithms[:, :-1], logarithms[:, -1]
        yield name, (count, padded)


def _logarithm(word: str) -> float:
    try:
        chance = float(word)
    except ValueError:
        chance = math.nan
    if not 0 <= chance < math.inf:
        raise ValueError(f"expected a probability, but got {word[:80]!r}")
    return math.log(chance) if chance > _IMPOSSIBLE else -math.inf


def _symbols(lists: Mapping[str, str], phones: Mapping[str, int]) -> Iterator[int]:
    """A line with one name is the next symbol. Lines with two come last, and only say that both are one model."""
    past_symbols = False
    for number, words in _lines(lists, "symbols"):
        with _at("symbols", number):
            found = {_find(phones, word, "phones") for word in words}
            if len(found) > 1:
                raise ValueError("these names stand for different models in the list of phones")
            if len(words) == 1 and past_symbols:
                raise ValueError("a single name comes after the pairs of names")
        past_symbols = len(words) > 1
        if not past_symbols:
            yield found.pop()
    if "sp" in phones:
        yield phones["sp"]


def _lines(lists: Mapping[str, str], name: str) -> list[tuple[int, list[str]]]:
    lines = [(number, words) for number, line in enumerate(lists[name].splitlines(), 1) if (words := line.split())]
    if not lines:
        raise ModelError(f"The list of {name} is empty.")
    return lines


def _find(known: Mapping[str, Value], name: str, where: str) -> Value:
    if name not in known:
        raise ValueError(f"{name[:80]!r} is not in the list of {where}")
    return known[name]


@contextmanager
def _at(name: str, number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as cause:
        raise ModelError(f"The list of {name}, line {number}: {cause}.") from None
