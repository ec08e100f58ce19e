"""Runs a recipe on a Dask cluster.

The client reads the data and sends it in ranges of batches, so the workers need no shared files, and every format
splits alike. The scheduler keeps a range until its result is back, and gives it to another worker if one dies.
"""

import hashlib
import threading
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from graphmill_engine.data.blocks import Block, groups
from graphmill_engine.data.evaluation.recipe import Progress, Recipe
from graphmill_engine.formats.loading import load
from graphmill_engine.runtime.program import Program, compile
from graphmill_engine.support.errors import DeviceError
from graphmill_engine.support.limits import Cancellation, Limits

RANGE_BATCHES = 16
WAIT_SECONDS = 60
"""How long a cluster may have no scheduler or no worker."""

_programs: dict[Any, Program] = {}
_loading = threading.Lock()


@dataclass(frozen=True)
class Placement:
    device: str
    threads: int | None
    limits: Limits


def _evaluate_range(
    content: bytes, digest: str, placement: Placement, recipe: Recipe, blocks: Iterable[Block]
) -> tuple[Block, Progress]:
    """On a worker, which keeps the last model compiled. Dask runs a task on each core, so each takes one thread."""
    with _loading:
        if (program := _programs.get((digest, placement))) is None:
            _programs.clear()
            graph = load(content, limits=placement.limits)
            program = compile(graph, placement.device, placement.threads or 1, limits=placement.limits)
            _programs[digest, placement] = program
    outputs, total = [], Progress()
    for block in blocks:
        written, progress = recipe.run(block, program.evaluate)
        outputs.append(written)
        total.extend(progress)
    return Block.join(outputs), total


def run_on_cluster(
    address: str,
    content: bytes,
    placement: Placement,
    recipe: Recipe,
    batches: Iterable[Block],
    cancellation: Cancellation,
) -> Iterator[tuple[Block, Progress]]:
    """The outputs and totals of each range, in order."""
    try:
        import distributed  # Dask is optional.
    except ImportError:
        raise DeviceError("Evaluating on a cluster needs Dask: pip install 'graphmill[dask]'.") from None
    dask: Any = distributed

    @contextmanager
    def calling() -> Iterator[None]:
        """Around every call to the cluster, and not the reading of data, whose own errors are OSErrors too."""
        try:
            yield
        except Exception as error:
            if isinstance(error, dask.KilledWorker | dask.CancelledError | OSError) or client.status != "running":
                reason = str(error) or type(error).__name__
                raise DeviceError(f"The Dask cluster at {address} failed: {reason}") from None
            raise

    def threads() -> int:
        with calling():
            return sum(client.nthreads().values())

    def submit(*arguments: Any) -> Any:
        with calling(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return client.submit(*arguments, pure=False)

    def wait(future: Any) -> tuple[Block, Progress]:
        alone = 0
        while True:
            cancellation.check()
            with calling(), suppress(TimeoutError):
                result: tuple[Block, Progress] = future.result(timeout=1)
                return result
            alone = 0 if threads() else alone + 1
            if alone > WAIT_SECONDS:
                raise DeviceError(f"The Dask cluster at {address} has no workers.")

    try:
        client = dask.Client(address, timeout=WAIT_SECONDS / 6, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DeviceError(f"There is no Dask scheduler at {address}: {error}") from None
    with client:
        # A task, where scattered data would be lost with its worker.
        model, digest = submit(bytes, content), hashlib.sha256(content).hexdigest()
        pending: deque[Any] = deque()
        for blocks in groups(batches, lambda block: block.size, RANGE_BATCHES):
            pending.append(submit(_evaluate_range, model, digest, placement, recipe, blocks))
            while len(pending) > 2 * max(1, threads()):
                yield wait(pending.popleft())
        while pending:
            yield wait(pending.popleft())
