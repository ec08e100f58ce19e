"""Grouping core nodes into kernels, for every compiled back end.

`forms` rewrites the graph into the few ops that fuse, `grouping` decides what is computed where, and the result is
a list of `kernels.Kernel`: loop nests over strided buffers, which a back end only has to print.
"""
