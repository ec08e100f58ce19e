"""Fuzz the lattice criterion with damaged lattices and lists: python fuzz/lattices.py [--seconds 300] [--seed 0]

The reader of lattice archives is among those of data_files.py.
"""

import json
import sys
from functools import cache

import numpy as np
from harness import LIMITS, main, mutate_bytes

import graphmill_engine as gm
from lattice_files import LISTS, as_floats, criterion, random_inputs, random_lattice

MODES = [{}, {"SeqGammarUsesMBR": True, "SeqGammarBMMIFactor": 0.1}, {"DoReferenceAlign": True}]
SEEDS = [random_lattice(np.random.default_rng(seed), words=1 + seed % 4) for seed in range(12)]


def make_mutant(random):
    """A line of JSON that says what to run, and then the lattice."""
    seed, lists = random.randrange(len(SEEDS)), dict(LISTS)
    content = bytearray(SEEDS[seed].content(acoustic_scores=random.randrange(2)))
    match random.randrange(8):
        case 0:
            name = random.choice(list(lists))
            lists[name] = mutate_bytes(lists[name].encode(), random).decode(errors="replace")
        case 1 | 2 | 3:
            content = mutate_bytes(content, random)
        case _:  # The fields are not whole bytes.
            for _ in range(random.choice((1, 1, 2, 3))):
                content[random.randrange(len(content))] ^= 1 << random.randrange(8)
    return json.dumps([seed, random.randrange(len(MODES)), lists]).encode() + b"\n" + content


@cache
def _whole_program(device, mode):
    return criterion(device, LISTS, LIMITS, **MODES[mode])


def exercise(mutant, folder, device):
    line, _, content = mutant.partition(b"\n")
    seed, mode, lists = json.loads(line)
    inputs = random_inputs(np.random.default_rng(seed), [SEEDS[seed]]) | {"lattice": [as_floats(content)]}
    inputs["labels"][0][:] = np.eye(inputs["labels"][0].shape[1])[8]  # A pause can always be aligned.
    program = _whole_program(device, mode) if lists == LISTS else criterion(device, lists, LIMITS, **MODES[mode])
    try:
        result = program.evaluate(gm.Request(inputs, gradients=gm.Gradients("loss", ["prediction"])))
    except gm.GraphmillError:
        return "refused"
    if np.isnan(result.outputs["loss"]) or np.isnan(result.gradients["prediction"][0]).any():
        raise AssertionError("A lattice that was accepted gave NaN.")
    return "ran"


if __name__ == "__main__":
    sys.exit(main(__doc__, make_mutant, exercise))
