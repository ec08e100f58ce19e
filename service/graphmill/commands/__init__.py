"""The commands of the `graphmill` program, one in each module."""
