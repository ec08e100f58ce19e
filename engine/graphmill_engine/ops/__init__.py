"""CNTK's ops, which graph JSON and the builder use too.

`declarations` says how an op is declared, the family modules declare and lower the ops, and `catalogue` gathers them.
"""
