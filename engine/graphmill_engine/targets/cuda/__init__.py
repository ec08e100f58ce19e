"""The `cuda` target: generated kernels and cuBLAS, through CuPy. Nothing imports CuPy until a card is asked for.

Planning:  target chooses each node's step, and placement says which nodes stay on the host.
Printing:  nests, products and tiles print the compiler's kernels as C, through printer; nvrtc compiles that.
Steps:     launching runs printed kernels; indexing, recurrence and steps have the rest.
Running:   opening finds a GPU and selftest tries it; streams is one run; replay records runs; blas calls cuBLAS.
"""
