"""What every layer may use and that knows nothing of graphs: errors, limits, options and plumbing."""
