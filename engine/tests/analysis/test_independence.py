"""On random core graphs, whatever the proof calls joined must really be the parts' values, joined."""

import numpy as np

from core_helpers import compute
from graphmill_engine.analysis.independence import COUNT, SHARED, Joined, Proof
from graphmill_engine.core.node import Node, nodes_in
from graphmill_engine.core.walk import evaluate
from random_graphs import RandomGraph


def facts_for(feeds, count):
    facts = {node: SHARED for node in feeds if not node.shape} | {count: COUNT}
    for node in feeds:
        if node.shape and all(size in facts for size in nodes_in(node.shape)) and node.shape.count(count) < 2:
            facts[node] = Joined(node.shape.index(count)) if count in node.shape else SHARED
    return facts


def part_of(feeds, facts, count, rows):
    part = {node: feeds[node] for node, fact in facts.items() if fact is SHARED} | {count: len(rows)}
    return part | {node: feeds[node].take(rows, fact.axis) for node, fact in facts.items() if isinstance(fact, Joined)}


def test_what_is_proved_is_true():
    proved = refused = 0
    for seed in range(400):
        graph = RandomGraph(seed, steps=4)
        count = next(iter(nodes_in(graph.values[0].shape)), None)
        if not isinstance(count, Node) or graph.feeds.get(count, 0) < 3:
            continue
        facts = facts_for(graph.feeds, count)
        proof = Proof(facts)
        proof.extend(graph.values)
        joined = [node for node in graph.values[1:] if isinstance(proof.facts[node], Joined)]
        parts = [part_of(graph.feeds, facts, count, rows) for rows in np.split(np.arange(graph.feeds[count]), [1])]
        sizes = [{node: np.asarray(value) for node, value in part.items()} for part in parts]
        if not all(evaluate(check, given) for check in proof.checks for given in sizes):
            continue
        proved, refused = proved + len(joined), refused + 4 - len(joined)
        pieces = [compute(joined, part) for part in parts]
        for node, whole, *own in zip(joined, compute(joined, graph.feeds), *pieces, strict=True):
            together = np.concatenate(own, proof.facts[node].axis)
            np.testing.assert_allclose(together, whole, 1e-4, 1e-5, err_msg=f"seed {seed}", strict=True)
    assert proved > 100 and refused > 50
