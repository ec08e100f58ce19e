"""The portable optimiser: what every compiled back end runs before its own passes."""

from collections.abc import Callable, Sequence

from graphmill_engine.core.node import Node
from graphmill_engine.passes.algebra import (
    collapse_normalisations,
    expand_powers,
    join_padded_parts,
    merge_gate_products,
    trim_oversized_windows,
    turn_weight_gradients,
)
from graphmill_engine.passes.cleanup import clean_up
from graphmill_engine.passes.layout import sink_transposes

_PASSES = (
    clean_up,
    expand_powers,
    join_padded_parts,
    turn_weight_gradients,
    trim_oversized_windows,
    sink_transposes,
    collapse_normalisations,
    merge_gate_products,
)


def optimise(outputs: Sequence[Node], check: Callable[[], None] = lambda: None) -> list[Node]:
    """`check` is called between passes, and may raise."""
    for one_pass in _PASSES:
        check()
        outputs = one_pass(outputs)
    return list(outputs)
