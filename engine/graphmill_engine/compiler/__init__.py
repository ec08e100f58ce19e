"""From a core graph to a plan. Everything that does not depend on the device is decided here, once.

`products` gives each product its types, `forms` rewrites the graph into the few ops that fuse, and `grouping` decides
what is stored and what is computed inside which kernel. The result is a `schedule` of `kernels`: loop nests over
strided buffers. A `target` says what it can print, prints those kernels, and wraps them in the steps of a `plan`.
"""
