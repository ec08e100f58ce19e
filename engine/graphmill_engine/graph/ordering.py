"""The order in which functions can be lowered."""

from collections.abc import Iterable, Iterator

from graphmill_engine.graph.variables import Function
from graphmill_engine.support.errors import ModelError, listing


def feeders(function: Function) -> Iterator[Function]:
    return (operand.owner for operand in function.operands if operand and operand.owner)


def components(roots: Iterable[Function]) -> list[list[Function]]:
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
    return len(component) > 1 or component[0] in feeders(component[0])


def cycle_without_delay(labels: Iterable[str]) -> ModelError:
    return ModelError(f"The nodes {listing(labels)} form a cycle with no delay (PastValue or FutureValue) in it.")
