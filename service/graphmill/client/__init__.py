"""The Python client. Its public names are exported by `graphmill`."""
