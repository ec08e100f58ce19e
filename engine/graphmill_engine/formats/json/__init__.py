"""Graph JSON, version 1: reading it, writing it, and its JSON Schema.

Users store these documents, so whatever loads today must load for ever, with the same meaning.
"""

from graphmill_engine.formats.json.reading import read_graph
from graphmill_engine.formats.json.schema import graph_schema
from graphmill_engine.formats.json.text import looks_like_json
from graphmill_engine.formats.json.writing import save_graph

__all__ = ["graph_schema", "looks_like_json", "read_graph", "save_graph"]
