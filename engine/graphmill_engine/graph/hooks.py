"""What two conveniences of the public classes need from the layers above this one.

`x + y` makes an op, and `graph.save` writes a format, but both ops and formats are built on the graph. So this
package only declares the two functions, and `graphmill_engine/__init__.py` supplies them.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

make_op: Callable[..., Any]
"""Takes an op's name and its operands, and gives its first output."""
save_graph: Callable[[Any, str | os.PathLike[str], Sequence[str] | None], None]
