"""Read and write data files, and evaluate a model on a whole data set."""

from graphmill_engine.data.evaluation import Summary, evaluate
from graphmill_engine.data.reading import Reading, read
from graphmill_engine.data.writing import write

__all__ = ["Reading", "Summary", "evaluate", "read", "write"]
