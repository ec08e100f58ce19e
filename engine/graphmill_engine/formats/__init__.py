"""Each format parses a file into a Graph and says what its ops mean in core ops. Its quirks end here."""
