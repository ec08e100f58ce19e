"""graphmill: evaluate tensor graphs over HTTP."""
