"""A test at start-up that compares each family of generated kernels with numpy, on the card itself."""

import logging
from collections.abc import Collection

from graphmill_engine.compiler.plan import Run
from graphmill_engine.compiler.target import Compilation, Target
from graphmill_engine.core.node import Array
from graphmill_engine.support.errors import DeviceError
from graphmill_engine.support.limits import Limits
from graphmill_engine.targets.cuda.cards import FAMILIES, Card
from graphmill_engine.targets.cuda.target import CudaTarget
from graphmill_engine.targets.numpy import NumpyTarget
from graphmill_engine.targets.probes import SMALL_PROBES, Feeds, difference

log = logging.getLogger("graphmill.cuda")


def _evaluate(target: Target, family: str) -> list[Array]:
    feeds = Feeds()
    outputs = SMALL_PROBES[family].build(feeds)
    plan = target.plan(list(feeds), outputs, Compilation())
    # A run is recorded the second time and replayed the third.
    runs = range(3 if family == "replay" else 1)
    return [result for run in runs for result in target.execute(plan, feeds.varied(run), Run(Limits()))]


def _fault(card: Card, family: str, disabled: Collection[str]) -> str | None:
    """What is wrong with a family's probe, if anything."""
    target = CudaTarget(card, disabled)
    try:
        found = _evaluate(target, family)
    except DeviceError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    if max(map(difference, found, _evaluate(NumpyTarget(), family))) > SMALL_PROBES[family].tolerance:
        return "the results differ from the reference"
    if family == "replay" and family not in disabled and not target.replayer.recordings:
        return "no CUDA graph could be captured"
    return None


def failing_families(card: Card) -> frozenset[str]:
    """Each family is tried together with those that passed before it, so a failure is its own."""
    disabled, failing = set(FAMILIES), set()
    for family in FAMILIES:
        if not (fault := _fault(card, family, disabled - {family})):
            disabled.remove(family)
        elif second := _fault(card, family, disabled):
            raise DeviceError(f"The {family} kernels fail ({fault}), and so does plain CuPy ({second}).")
        else:
            log.warning("The %s kernels are switched off on cuda:%d: %s", family, card.index, fault)
            failing.add(family)
    card.release()
    return frozenset(failing)
