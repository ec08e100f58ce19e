"""What a compilation or a long run holds up, and what it does not. Each is held still while the others are asked."""

import logging
import threading
from contextlib import contextmanager

import pytest

import graphmill_engine as gm
from graphmill_engine.compiler.target import Target
from graphmill_engine.pool import spares
from graphmill_engine.pool.lanes import Lane
from graphmill_engine.pool.models import tenancy_of
from pool_helpers import assert_same, dense, load, node, random, sequence, wait_until, weights

PATIENCE = 60


def request(rows=1, **more):
    return gm.Request({"x": random(0, rows, 3)}, **more)


def gradient():
    return request(gradients=gm.Gradients("z", ["W"]))


@contextmanager
def holding(monkeypatch, owner, method, matches=lambda *_: True):
    """Calls that match wait for the end of the block. This yields the list of those that have come."""
    calls, resume, original = [], threading.Event(), getattr(owner, method)

    def held(*arguments):
        if matches(*arguments):
            calls.append(arguments)
            resume.wait()
        return original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, held)
        try:
            yield calls
        finally:
            resume.set()


def running_long(monkeypatch, models):
    return holding(monkeypatch, Lane, "_evaluate", lambda lane, job, *_: job.model in models)


def known(pool, seconds):
    """A model whose request has run, and is taken to last this long."""
    model = pool.add(dense())
    pool.evaluate(model, request())
    (profile,) = tenancy_of(model)._profiles.values()
    profile.estimate = lambda *_: seconds
    return model


@pytest.fixture
def pool():
    with gm.Pool(["numpy"], workers=2, max_batch=1) as pool:
        yield pool


def test_compiling_holds_no_worker(pool, monkeypatch):
    monkeypatch.setattr(spares, "QUICK_SECONDS", 1000)  # No run counts as long, so only stepping aside can help.
    large, other = pool.add(dense()), known(pool, 2000)
    pool.evaluate(large, request())
    with holding(monkeypatch, Target, "plan") as compiling:
        firsts = [pool.submit(large, gradient()) for _ in range(10)]
        wait_until(lambda: compiling and pool.status()[0].running >= 2)
        for model in other, large:
            assert pool.submit(model, request()).result(PATIENCE).result.outputs["z"].shape == (1, 4)
        assert not any(future.done() for future in firsts) and len(compiling) == 1
    expected = gm.compile(large.graph, "numpy").evaluate(gradient()).gradients
    for future in firsts:
        assert_same(future.result(PATIENCE).result.gradients, expected)


def test_compilations_never_take_the_last_spare(pool, monkeypatch):
    quick = known(pool, 0)
    with holding(monkeypatch, Target, "plan") as compiling:
        firsts = [pool.submit(pool.add(dense()), request()) for _ in range(12)]
        wait_until(lambda: len(compiling) == 7)
        pool.submit(quick, request()).result(PATIENCE)
        assert pool.status()[0].queued == 5
    assert all(future.result(PATIENCE) for future in firsts)


def test_quick_and_new_requests_pass_long_runs_and_long_ones_wait(pool, monkeypatch):
    slow, also_slow, quick, new = known(pool, 5), known(pool, 5), known(pool, 0), pool.add(dense())
    with running_long(monkeypatch, [slow, also_slow]) as runs:
        futures = [pool.submit(model, request()) for model in (slow, slow, slow, also_slow)]
        futures.append(pool.submit(slow, gradient()))
        wait_until(lambda: len(runs) == 2)
        for model in quick, new, quick:
            pool.submit(model, request()).result(PATIENCE)
        assert len(runs) == 2 and pool.status()[0].queued == 3
    assert all(future.result(PATIENCE) for future in futures)


def test_few_requests_of_unknown_length_join_the_long_runs(pool, monkeypatch):
    quick, unknown = known(pool, 0), [pool.add(dense()) for _ in range(7)]
    with running_long(monkeypatch, unknown) as runs:
        futures = [pool.submit(model, request()) for model in unknown]
        wait_until(lambda: len(runs) == 4)
        pool.submit(quick, request()).result(PATIENCE)
        assert len(runs) == 4
    assert all(future.result(PATIENCE) for future in futures)


def test_no_spare_starts_beside_a_short_run(pool, monkeypatch):
    monkeypatch.setattr(spares, "QUICK_SECONDS", 1000)
    busy, quick = known(pool, 0), known(pool, 0)
    with running_long(monkeypatch, [busy]) as runs:
        for _ in range(2):
            pool.submit(busy, request())
        wait_until(lambda: len(runs) == 2)
        pool.submit(quick, request())
        (lane,) = pool._lanes
        with pool._lock:
            assert len(lane.queue) == 1 and spares.job_for_spare(lane, lane.queue) is None


def test_a_compilation_is_logged_and_is_no_part_of_the_estimate(pool, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "graphmill.pool")
    (lane,), plan, now = pool._lanes, Target.plan, [0]
    lane.clock = lambda: now[0]

    def slow_plan(*arguments):
        now[0] += 100
        return plan(*arguments)

    monkeypatch.setattr(Target, "plan", slow_plan)
    model = pool.add(dense(), name="dense")
    pool.evaluate(model, request())
    (profile,) = tenancy_of(model)._profiles.values()
    assert now[0] >= 100 and profile.estimate(lane.residents[model], 3) == 0
    pool.evaluate(model, request())
    (line,) = caplog.records
    assert line.fields["model"] == "dense" and line.fields["compileSeconds"] > 0


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_a_replacement_is_compiled_for_what_is_usually_asked(device, monkeypatch):
    def graph(width, hidden="xW"):
        nodes = [node(hidden, "Times", "x", "W"), node("z", "Tanh", hidden)]
        return load([sequence("x", 3)], nodes, [weights("W", 3, width)])

    usual = [gradient, lambda: request(outputs=["xW"])]
    rare = request(reductions=[gm.Reduction("top", "z", "Max")])
    with gm.Pool([device]) as pool:
        old, new = pool.add(graph(4)), pool.add(graph(5))
        for asked in [make() for make in usual * 2] + [rare]:
            pool.evaluate(old, asked)
        pool.prepare(new, replacing=old)
        pool.prepare(pool.add(graph(4, hidden="renamed")), replacing=old)
        plans, plan = [], Target.plan
        monkeypatch.setattr(Target, "plan", lambda *arguments: plans.append(1) or plan(*arguments))
        assert pool.evaluate(new, usual[0]()).result.gradients["W"].shape == (3, 5)
        assert pool.evaluate(new, usual[1]()).result.outputs["xW"].shape == (1, 5)
        assert not plans
        pool.evaluate(new, rare)
        assert plans
