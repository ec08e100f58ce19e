"""The graph of named nodes that every format yields and that users inspect, and its lowering to the core."""
