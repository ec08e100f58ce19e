import numpy as np
import pytest

import graphmill_engine as gm


def test_a_sparse_value_from_lists():
    assert np.asarray(gm.Sparse([2, 0], [0.5, 3], [0, 0, 2], 3)).tolist() == [[0, 0, 0], [3, 0, 0.5]]
    assert np.asarray(gm.Sparse([], [], [0, 0], 2)).tolist() == [[0, 0]]
    with pytest.raises(gm.InputError, match="indices of a sparse value"):
        gm.Sparse([[0, 1], [2]], [1, 1, 1], [0, 2, 3], 3)


def test_the_flaws_of_sparse_sequences_do_not_cancel():
    too_many, too_few = gm.Sparse([1, 2], [1, 1], [0, 1], 3), gm.Sparse([0], [1], [0, 2], 3)
    x = gm.input(3, name="x", dynamic_axes=("batch", "sequence"), sparse=True)
    with pytest.raises(gm.InputError, match="row starts"):
        gm.compile(gm.Graph(-x), device="numpy").run({"x": [too_many, too_few]})
