"""CNTK's model files. `model_file` reads those of version 2, and the package `v1` the legacy ones."""
