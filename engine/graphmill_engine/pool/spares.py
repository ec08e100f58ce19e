"""When a spare worker takes a job. Spares keep a device answering while its own workers compile, or have long runs.

A worker that compiles has given up its place, so a spare may take any job. While every run is long, a spare may take a
job that is known to be quick, or another model's job of unknown length. A generation counts as long from
its start, and any other model's job may pass it; a spare never takes one.
Otherwise jobs wait, and so grow into batches.
"""

import time
from collections.abc import Iterable

from graphmill_engine.pool.jobs import Job
from graphmill_engine.pool.lanes import Lane
from graphmill_engine.pool.models import tenancy_of

QUICK_SECONDS = 0.02
"""A run that has lasted longer is long, and a job that should take no longer is quick."""
_MOST_GUESSES = 2
"""A job of unknown length may turn out long, and then only slows the others."""


def job_for_spare(lane: Lane, jobs: Iterable[Job]) -> Job | None:
    """The first of these jobs that a spare should take now. The pool's lock is held."""
    spares_left = lane.device.spare_workers - sum(stint.spare for stint in lane.stints)
    if spares_left <= 0 or sum(not stint.spare for stint in lane.stints) < lane.workers:
        return None
    runs, long_ago = [stint for stint in lane.stints if not stint.compiling], time.perf_counter() - QUICK_SECONDS
    has_place = len(runs) < lane.workers
    all_generate = all(tenancy_of(stint.first.model).generates for stint in runs)
    if not has_place and not all_generate and any(stint.started > long_ago for stint in runs):
        return None
    # A job like one that is compiling would only wait for it. One like a long run would be long too, or could batch.
    blocked = {stint.first.profile for stint in lane.stints if stint.compiling or not has_place}
    may_guess, long_models = len(runs) < lane.workers + _MOST_GUESSES, {stint.first.model for stint in runs}
    for job in jobs:
        if job.profile in blocked or tenancy_of(job.model).generates:
            continue
        seconds = lane.estimate(job)
        if seconds is not None and seconds <= QUICK_SECONDS:
            return job
        worth_a_guess = (seconds is None or all_generate) and may_guess and job.model not in long_models
        if spares_left > 1 and (has_place or worth_a_guess):  # The last spare is kept for quick jobs.
            return job
    return None
