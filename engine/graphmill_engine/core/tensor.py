"""A core node together with its dynamic axes."""

from dataclasses import dataclass

from graphmill_engine.core.node import Node, Shape, Size
from graphmill_engine.core.sequences import Packing


@dataclass(frozen=True)
class SequenceAxis:
    """`name` is "sequence" or "sequence:<something>"."""

    name: str
    packing: Packing


@dataclass(frozen=True)
class Tensor:
    """A variable's value in the core graph.

    With dynamic axes (`batched`), the node's axis 0 has a row for each sample: for each entry of the batch, or
    with a `sequence` axis for each step of each sequence. The other axes are the sample's own.
    """

    node: Node
    batched: bool = False
    sequence: SequenceAxis | None = None

    @property
    def sample_shape(self) -> Shape:
        return self.node.shape[self.batched :]

    @property
    def known_shape(self) -> tuple[int | None, ...]:
        """The sample's shape as users see it, with None for a free dimension."""
        return tuple(size if isinstance(size, int) else None for size in self.sample_shape)

    @property
    def batch(self) -> Size:
        """The number of batch entries."""
        return self.sequence.packing.batch if self.sequence else self.node.shape[0]

    @property
    def dynamic_axes(self) -> tuple[str, ...]:
        return ("batch", self.sequence.name) if self.sequence else ("batch",) if self.batched else ()

    def holding(self, node: Node) -> "Tensor":
        """Another value with the same dynamic axes."""
        return Tensor(node, self.batched, self.sequence)
