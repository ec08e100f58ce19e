"""Writing a graph as standard ONNX.

    Graph -> core graph -> ONNX values -> model -> check -> file

`translation.py` walks the core graph. The rules that it applies are in `elementwise.py`, `movement.py`, `layers.py`,
`convolution.py`, `recurrence.py` and `bookkeeping.py`.
"""
