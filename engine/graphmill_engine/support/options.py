"""The switches that change how a graph is compiled or evaluated."""

from dataclasses import dataclass
from typing import Literal, get_args

from graphmill_engine.support.errors import InputError

Precision = Literal["float32", "bfloat16"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """CNTK's four switches, and the modes of evaluation."""

    force_deterministic_algorithms: bool = False
    force_constant_random_seed: bool = False
    share_node_value_matrices: bool = True
    optimize_gradient_accumulation: bool = True
    training: bool = False
    allow_tf32: bool = False
    precision: Precision = "float32"
    """With bfloat16, a device may round the operands of float32 products and convolutions. Sums stay float32."""

    def __post_init__(self) -> None:
        if self.precision not in get_args(Precision):
            raise InputError(f"Expected precision to be float32 or bfloat16, but got {self.precision!r:.80}.")
