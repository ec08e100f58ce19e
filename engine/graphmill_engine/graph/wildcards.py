"""Names of outputs that stand for several variables, such as `*/Softmax_output_0`."""

import re
from collections.abc import Iterable
from fnmatch import translate

from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.variables import Variable
from graphmill_engine.support.errors import InputError, listing

_MOST_PATTERNS = 64
_LONGEST_PATTERN = 1000


def find_outputs(graph: Graph, texts: Iterable[str]) -> dict[str, Variable]:
    """The variables that these strings ask for, by their keys in a result."""
    found: dict[str, Variable] = {}
    for text, keys in expand_wildcards(graph, texts).items():
        found |= {key: graph.find(key) for key in keys or [text]}
    return found


def expand_wildcards(graph: Graph, texts: Iterable[str]) -> dict[str, list[str]]:
    """For each string, the keys of the variables that it matches, in the graph's order; none if it is no pattern."""
    expanded: dict[str, list[str]] = {text: [] for text in texts}
    patterns = [text for text in expanded if isinstance(text, str) and ("*" in text or "?" in text)]
    if not patterns:
        return expanded
    taken = {text for variable in graph.variables for text in (variable.name, variable.uid)}
    taken |= {function.uid for function in graph.functions}
    patterns = [text for text in patterns if text not in taken]
    if len(patterns) > _MOST_PATTERNS or any(len(text) > _LONGEST_PATTERN for text in patterns):
        raise InputError(f"Expected at most {_MOST_PATTERNS} names with wildcards, of {_LONGEST_PATTERN} characters.")
    keys = {graph.key(variable): variable.name for variable in graph.variables}
    for text in patterns:
        # Brackets are common in names, so they stand for themselves.
        matches = re.compile(translate(text.replace("[", "[[]"))).match
        expanded[text] = [key for key, name in keys.items() if matches(key) or (name and matches(name))]
        if not expanded[text]:
            raise InputError(f"No variable matches {text[:200]!r}. The graph has {listing(keys)}.")
    return expanded
