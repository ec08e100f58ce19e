"""What runs a plan: `numpy` is the plain reference, and `cpu` and `cuda` print the compiler's kernels."""
