"""The core graph: a small, acyclic vocabulary that every format lowers to and every target runs.

It knows no format and no target. Importing the package registers all its ops.
"""

from graphmill_engine.core import calls, control, elementwise, indexing, movement, products, reductions, sequences

__all__ = ["calls", "control", "elementwise", "indexing", "movement", "products", "reductions", "sequences"]
