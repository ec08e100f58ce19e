"""From a request to its answer: find what it asks for in the graph, check its inputs, and keep its plans."""
