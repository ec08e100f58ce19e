"""CNTK's lattice criterion for speech. A senone is a tied state of the phones' hidden Markov models.

phones     the four lists that describe those models
parsing    a lattice, from its bytes
alignment  the best states for a phone between two frames
paths      sums over all the paths through a lattice
criterion  the op
"""
