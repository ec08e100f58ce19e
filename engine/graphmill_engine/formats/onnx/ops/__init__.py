"""Lowerings from ONNX ops to the core, by family. Each module registers its own, and `importer` imports them all."""
