"""The `cuda` back end: generated kernels and cuBLAS, through CuPy. Nothing imports CuPy until a card is asked for."""
