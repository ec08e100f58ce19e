"""Rewrites of the core graph. Each pass takes the outputs and returns equivalent ones."""
