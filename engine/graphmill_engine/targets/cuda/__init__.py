"""The `cuda` target: generated kernels and NVIDIA's libraries, through CuPy, which is imported only for a card.

Planning:    target chooses each node's step, and placement says which nodes stay on the host.
Printing:    nests, tiles and attention_tiles print the compiler's kernels as C, through printer; nvrtc compiles that.
Steps:       launching, products and attention run printed kernels; indexing, recurrence and steps have the rest.
Candidates:  matrices, convolutions and dnn_attention offer a step's work to a library, and candidates judges them.
Libraries:   blas, blas_lt and dnn hold every call into one.
Running:     opening finds a GPU and selftest tries it; streams is one run; replay records runs.
"""
