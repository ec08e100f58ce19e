"""The switches that change how a graph is compiled or evaluated."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Options:
    """CNTK's four switches, and the modes of evaluation."""

    force_deterministic_algorithms: bool = False
    force_constant_random_seed: bool = False
    share_node_value_matrices: bool = True
    optimize_gradient_accumulation: bool = True
    training: bool = False
    allow_tf32: bool = False
