"""A plugin for the whole suite, named in pytest's settings: every pass is followed by the verifier."""

from graphmill_engine.passes import optimise

optimise.verifying = True
