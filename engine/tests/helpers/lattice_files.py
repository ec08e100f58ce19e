"""Small lattices with their lists, and the criterion worked out by listing every path."""

import itertools
import struct
from typing import NamedTuple

import numpy as np

import graphmill_engine as gm

TRANSITIONS = {
    "plain": [[1, 0, 0, 0], [0.6, 0.4, 0, 0], [0, 0.3, 0.7, 0], [0, 0, 0.55, 0.45]],
    "silent": [[1, 0, 0, 0], [0.5, 0.3, 0.2, 0], [0, 0.8, 0.2, 0], [0.25, 0, 0.35, 0.4]],
    "short": [[0.9, 0.1, 0], [0.4, 0.5, 0.1], [0, 0.2, 0.8]],
    "pause": [[0.7, 0.3], [0.6, 0.4]],
}
PHONES = {
    "a": ("plain", [0, 1, 2]),
    "b": ("plain", [3, 1, 4]),
    "c": ("short", [5, 6]),
    "sil": ("silent", [7, 8, 9]),
    "sp": ("pause", [8]),
}
SYMBOLS = ["sil", "c", "sp", "a", "b"]
SENONES = 10
LISTS = {
    "symbols": "".join(f"{name}\n" for name in [*SYMBOLS, "x-a+y a"]),
    "phones": "".join(
        f"{name} {matrix} {' '.join(f's{senone}' for senone in senones)}\n"
        for name, (matrix, senones) in {**PHONES, "x-a+y": PHONES["a"]}.items()
    ),
    "states": "".join(f"s{senone}\n" for senone in range(SENONES)),
    "transitions": "".join(
        f"{name} {len(rows) - 1} {' '.join(map(str, np.ravel(rows)))}\n" for name, rows in TRANSITIONS.items()
    ),
}


class Edge(NamedTuple):
    start: int
    end: int
    language_score: float
    units: tuple[tuple[str, int], ...]
    """Each phone with its frames."""


class Lattice(NamedTuple):
    times: list[int]
    edges: list[Edge]

    def content(self, acoustic_scores=False):
        """As CNTK writes it: equal words share their tokens, and a pause at a word's end is left out."""
        tokens, firsts, edges = [], {}, []
        for start, end, score, units in self.edges:
            has_pause = len(units) > 1 and units[-1][0] == "sp"
            stored = units[: len(units) - has_pause]
            if (score, stored) not in firsts:
                tokens += np.float32([-7.5] * acoustic_scores + [score]).view("<u4").tolist()
                firsts[score, stored] = len(tokens)
                for place, (name, frames) in enumerate(stored, 1):
                    tokens.append(SYMBOLS.index(name) | frames << 19 | (place == len(stored)) << 31)
            edges.append(start | end << 20 | has_pause << 39 | firsts[score, stored] << 40)
        flags = SYMBOLS.index("sp") | acoustic_scores << 31
        header = struct.pack("<IIIffdII", 2, len(self.times), len(edges), 1, 0, 0.01, self.times[-1], flags)
        sections = (b"NODS", self.times, "<u2"), (b"EDGS", edges, "<u8"), (b"ALNS", tokens, "<u4")
        parts = [tag + struct.pack("<I", len(items)) + np.array(items, kind).tobytes() for tag, items, kind in sections]
        return b"LAT " + header + b"".join(parts) + b"END "


def as_floats(content):
    return np.frombuffer(content + bytes(-len(content) % 4), np.float32).reshape(-1, 1)


def random_lattice(random, words=3, width=2, reach=2):
    """Up to `width` nodes at each of `words` + 1 times, with edges across up to `reach` of those."""
    marks = [0, *np.cumsum(random.integers(3, 6, words)).tolist()]
    levels = [0, *(level for level in range(1, words) for _ in range(random.integers(1, width + 1))), words]
    times, edges = [marks[level] for level in levels], []
    for end, level in enumerate(levels):
        for start in range(np.searchsorted(levels, level - reach), np.searchsorted(levels, level)):
            for _ in range(random.integers(1, 3)):
                score = -int(random.integers(1, 5)) / 4
                edges.append(Edge(start, end, score, _random_word(random, times[end] - times[start])))
    if random.integers(2):
        edges.append(Edge(len(times) - 1, len(times), -0.125, ()))
        times.append(times[-1])
    return Lattice(times, edges)


def _random_word(random, frames):
    units = []
    while frames >= 3:
        units.append((str(random.choice(["a", "b", "c", "sil"])), int(random.integers(3, min(frames, 5) + 1))))
        frames -= units[-1][1]
    return (*units, ("sp", frames)) if frames or random.integers(2) else tuple(units)


def best_states(likelihoods, units, start=0):
    """The score and the senones, by trying every sequence of states in each phone."""
    total, senones = 0.0, []
    for name, frames in units:
        (matrix, own), ways = PHONES[name], []
        for states in itertools.product(range(len(own)), repeat=frames):
            steps = zip((-1, *states), (*states, len(own)), strict=True)
            if chance := np.prod([TRANSITIONS[matrix][before + 1][after] for before, after in steps]):
                path = [own[state] for state in states]
                ways.append(
                    (
                        np.log(chance) + likelihoods[start + np.arange(frames), path].sum() if path else np.log(chance),
                        path,
                    )
                )
        score, path = max(ways, default=(-np.inf, [0] * frames))
        total, senones, start = total + score, senones + path, start + frames
    return total, senones


def by_every_path(lattice, likelihoods, reference, scale=14, language=14, penalty=0, boost=0):
    """The logarithm of the paths' summed likelihood, the expected correct frames, and the senones' posteriors."""
    aligned = {edge: best_states(likelihoods, edge.units, lattice.times[edge.start]) for edge in lattice.edges}
    whole, pending = [], [(0, 0.0, [])]
    while pending:
        node, score, senones = pending.pop()
        if node == len(lattice.times) - 1:
            whole.append((score, senones))
        for edge in (edge for edge in lattice.edges if edge.start == node):
            acoustic, more = aligned[edge]
            correct = np.sum(reference[len(senones) : len(senones) + len(more)] == more)
            boosted = 0 if [name for name, _ in edge.units] == ["sil"] else boost * correct
            own = (acoustic + language * edge.language_score + penalty) / scale - boosted
            pending.append((edge.end, score + own, senones + more))
    scores, paths = (np.array(part) for part in zip(*whole, strict=True))
    total = np.logaddexp.reduce(scores)
    chances = np.exp(scores - total)
    return total, chances @ (paths == reference).sum(1), np.tensordot(chances, np.eye(SENONES)[paths], 1)


def criterion_document(dtype="float32", lattice_type="float32", **attributes):
    sequence = {"shape": [SENONES], "dtype": dtype, "dynamicAxes": ["batch", "sequence"]}
    inputs = [{"name": name, **sequence} for name in ("labels", "prediction", "likelihoods")]
    inputs.append({"name": "lattice", "shape": [1], "dtype": lattice_type, "dynamicAxes": ["batch", "sequence:bytes"]})
    node = {"op": "LatticeSequenceWithSoftmax", "inputs": [entry["name"] for entry in inputs], "attributes": attributes}
    return {"version": 1, "inputs": inputs, "nodes": [{"name": "loss", **node}], "outputs": ["loss"]}


def criterion(device="numpy", lists=LISTS, limits=None, **options):
    return gm.compile(gm.load(criterion_document(lists=lists, **options), limits=limits), device, limits=limits)


def random_inputs(random, lattices):
    def draw():
        return [random.normal(0, 2, (lattice.times[-1], SENONES)).astype(np.float32) for lattice in lattices]

    labels = [np.eye(SENONES, dtype=np.float32)[scores.argmax(1)] for scores in draw()]
    stored = [as_floats(lattice.content(acoustic_scores=index % 2)) for index, lattice in enumerate(lattices)]
    return {"labels": labels, "prediction": draw(), "likelihoods": draw(), "lattice": stored}
