"""Read and write data files, and evaluate a model on a whole data set.

Only the names in `__all__` are public. Each function has a package: `readers`, `writers` and `evaluation`. Data moves
between them as `blocks`.
"""

from graphmill_engine.data.evaluation import Summary, evaluate
from graphmill_engine.data.readers import read
from graphmill_engine.data.writers import write

__all__ = ["Summary", "evaluate", "read", "write"]
