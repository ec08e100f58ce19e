"""The portable optimiser: what every compiled target runs before its own passes, and how any pass is run."""

from collections.abc import Callable, Iterable, Sequence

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
from graphmill_engine.passes.verify import faults

Pass = Callable[[Sequence[Node]], Sequence[Node]]

verifying = False
"""Whether the graph is verified after each pass. The tests turn it on."""

PASSES = (
    clean_up,
    expand_powers,
    join_padded_parts,
    turn_weight_gradients,
    trim_oversized_windows,
    sink_transposes,
    collapse_normalisations,
    merge_gate_products,
)


def optimise(
    outputs: Sequence[Node], check: Callable[[], None] = lambda: None, passes: Iterable[Pass] = PASSES
) -> list[Node]:
    """`check` is called between passes, and may raise."""
    for one_pass in passes:
        check()
        before, outputs = outputs, one_pass(outputs)
        if verifying and list(outputs) != list(before) and (fault := next(faults(before, outputs), None)):
            raise AssertionError(f"After the pass {getattr(one_pass, '__name__', one_pass)}: {fault}")
    return list(outputs)
