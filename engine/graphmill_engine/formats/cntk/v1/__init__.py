"""CNTK's legacy model files, which BrainScript and NDL wrote and which start with "BCN". Start at `reading`."""
