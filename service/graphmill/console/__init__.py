"""The page at /, and the drawing of a graph that it shares with `graphmill inspect --svg`."""
