"""The models that a server knows: where they lie, which are in memory, and the graphs that came with requests."""
