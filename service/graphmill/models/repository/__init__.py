"""Triton model repositories, which are served where they lie and never written to."""
