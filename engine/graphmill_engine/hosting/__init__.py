"""What a program that hosts the engine, such as graphmill's own service, needs beyond the released names.

This module only re-exports, so that the rest of the engine can move without its host knowing. It is outside the
compatibility promise: a name may change or go in any release. The names for data sets are in `hosting.data`, since
that package is slow to import.
"""

from graphmill_engine.core.node import STRING
from graphmill_engine.core.sparse import as_sparse
from graphmill_engine.core.strings import STRING_OVERHEAD, bytes_of_cell, cell_of, json_cells, string_array
from graphmill_engine.core.values import (
    EXACT_BELOW,
    NoSequences,
    RaggedError,
    as_array,
    concatenated,
    may_hold_rounded_integers,
    shown,
    with_names_for_non_finite,
)
from graphmill_engine.formats.finding import model_file
from graphmill_engine.graph.reductions import REQUEST_REDUCTIONS
from graphmill_engine.graph.wildcards import expand_wildcards
from graphmill_engine.pool.devices import find_devices
from graphmill_engine.pool.failures import without_frames
from graphmill_engine.pool.pool import evaluate_tiny
from graphmill_engine.support.errors import listing, suggestion
from graphmill_engine.support.files import publish, sync_folder
from graphmill_engine.support.folders import MOST_FILES, Folder, is_litter
from graphmill_engine.support.machine import host_cores
from graphmill_engine.support.options import Precision
from graphmill_engine.targets.checking import Finding, compare, kernel_checks

__all__ = [
    "EXACT_BELOW",
    "MOST_FILES",
    "REQUEST_REDUCTIONS",
    "STRING",
    "STRING_OVERHEAD",
    "Finding",
    "Folder",
    "NoSequences",
    "Precision",
    "RaggedError",
    "as_array",
    "as_sparse",
    "bytes_of_cell",
    "cell_of",
    "compare",
    "concatenated",
    "evaluate_tiny",
    "expand_wildcards",
    "find_devices",
    "host_cores",
    "is_litter",
    "json_cells",
    "kernel_checks",
    "listing",
    "may_hold_rounded_integers",
    "model_file",
    "publish",
    "shown",
    "string_array",
    "suggestion",
    "sync_folder",
    "with_names_for_non_finite",
    "without_frames",
]
