"""The `cuda` back end: generated kernels and cuBLAS, through CuPy. Nothing imports CuPy until a card is asked for.

Planning:  backend chooses each node's step, and placement says which nodes stay on the host.
Steps:     fused, products, indexing and recurrence launch kernels; steps has their base, and those that launch none.
Source:    printer writes a fused kernel's C, from c_scalars and prelude.cuh; compiler gives it to NVRTC.
Running:   cards opens a GPU and selftest tries it; context is one run's stream; replay records runs; blas calls cuBLAS.
"""
