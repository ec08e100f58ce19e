"""The order in which functions can be lowered."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from graphmill_engine.graph.variables import Function, definition_of
from graphmill_engine.support.errors import ModelError, listing


def feeders(function: Function) -> Iterator[Function]:
    return (operand.owner for operand in function.operands if operand and operand.owner)


def components(
    roots: Iterable[Function], feeders: Callable[[Function], Iterator[Function]] = feeders
) -> list[list[Function]]:
    """The roots and all that feed them, grouped into cycles or alone, each group after those that feed it.

    This is Tarjan's algorithm, with a stack of its own.
    """
    found: list[list[Function]] = []
    number: dict[Function, int] = {}
    lowest: dict[Function, int] = {}  # Only for functions that are not yet in a group.
    waiting: list[Function] = []
    path: list[tuple[Function, Iterator[Function], int]] = []

    def enter(function: Function) -> None:
        lowest[function] = number[function] = len(number)
        path.append((function, feeders(function), len(waiting)))
        waiting.append(function)

    for root in roots:
        if root not in number:
            enter(root)
        while path:
            function, rest, position = path[-1]
            if (feeder := next(rest, None)) is not None:
                if feeder not in number:
                    enter(feeder)
                elif feeder in lowest:
                    lowest[function] = min(lowest[function], number[feeder])
                continue
            path.pop()
            if lowest[function] < number[function]:
                lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[function])
                continue
            found.append(waiting[position:])
            del waiting[position:]
            for member in found[-1]:
                del lowest[member]
    return found


def is_cycle(component: list[Function]) -> bool:
    first = component[0]
    return len(component) > 1 or any(operand in first.outputs for operand in first.operands)


def untangled(cycle: Sequence[Function], values_only: bool = False) -> list[list[Function]]:
    """The components that remain of a cycle once its bundles are taken apart, each into a function for each output.

    A block that returns both an encoder's input and a decoder's state puts the two on one cycle, although the encoder
    needs nothing from the decoder. With `values_only`, operands that only lend their layout tie nothing either.
    """
    strands = [strand for function in cycle for strand in _strands(function)]
    makers = {output: strand for strand in strands for output in strand.outputs}

    def inner_feeders(function: Function) -> Iterator[Function]:
        ignored = definition_of(function).layout_operands if values_only else ()
        return (makers[x] for place, x in enumerate(function.operands) if x and x in makers and place not in ignored)

    return components(strands, inner_feeders)


def _strands(function: Function) -> list[Function]:
    if not definition_of(function).is_bundle or len(function.outputs) < 2:
        return [function]
    pairs = zip(function.operands, function.outputs, strict=True)
    return [replace(function, operands=[operand], outputs=[output]) for operand, output in pairs]


def cycle_without_delay(labels: Iterable[str]) -> ModelError:
    return ModelError(f"The nodes {listing(labels)} form a cycle with no delay (PastValue or FutureValue) in it.")
