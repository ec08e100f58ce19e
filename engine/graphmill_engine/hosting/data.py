"""What a host needs to evaluate an uploaded data set batch by batch, on a pool of its own.

Like `graphmill_engine.hosting`, this module only re-exports, and is outside the compatibility promise.
"""

from graphmill_engine.data.evaluation import Evaluation
from graphmill_engine.data.evaluation.planning import Task
from graphmill_engine.data.readers.source import Source
from graphmill_engine.data.readers.uploads import receive
from graphmill_engine.data.writers.text import json_lines

__all__ = ["Evaluation", "Source", "Task", "json_lines", "receive"]
