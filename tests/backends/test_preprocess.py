"""What the preprocess worker decides before it needs a GPU. tests/gpu checks its pixels."""

import numpy as np
import pytest
from amdinfer_preprocess.model import Preprocess

from amdinfer_worker import WorkerError
from tests.support.workers import settings


def test_the_parameters_declare_the_output():
    declaration = Preprocess.declare(settings(height=20, width=30, dtype="FLOAT16"))
    (output,) = declaration.outputs
    assert (output.dims, output.dtype, declaration.max_batch_size) == ((-1, 3, 20, 30), np.float16, 32)


@pytest.mark.parametrize(
    ("parameters", "error"),
    [
        ({"width": 8193}, "from 1 to 8192"),
        ({"dtype": "int8"}, "float32 or float16"),
        ({"mean": "0.5, 0.5"}, "'mean' must be one number or three"),
        ({"std": "nan"}, "'std' must be one number or three"),
        ({"std": "[1, 0, 1]"}, "cannot hold 0"),
        ({"mean": "0.5", "std": "(1 2 3)"}, "needs an NVIDIA GPU"),
    ],
)
def test_a_load_that_cannot_work_says_why(parameters, error):
    with pytest.raises(WorkerError, match=error):
        Preprocess.declare(settings(**parameters))
        Preprocess(settings(**parameters))
