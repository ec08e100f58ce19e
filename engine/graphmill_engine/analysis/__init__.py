"""Proofs about a core graph, which decide whether requests may be batched and sequences streamed."""
