import ml_dtypes
import numpy as np
import pytest

from shm.tensors.any_array import as_array, as_type
from shm.tensors.spec import Tensor


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("view", [np.s_[...], np.s_[::2, 1:], np.s_[:0], np.s_[0, 0, ...]])
def test_a_dlpack_array_is_seen_where_it_lies(view):
    source = np.arange(12, dtype=np.int16).reshape(4, 3)[view]
    array = as_array(OnlyDLPack(source))
    np.testing.assert_array_equal(array, source, strict=True)
    assert np.shares_memory(array, source) or not source.size


def test_numbers_take_the_declared_type_only_if_they_survive():
    assert as_type([2**63 + 1, 1], Tensor("x", np.uint64, [2])).tolist() == [2**63 + 1, 1]
    assert as_type([0.1], Tensor("x", ml_dtypes.bfloat16, [1])).tolist() == [0.10009765625]
    for dtype, value in ((np.int8, 128), (np.uint8, -1), (np.int32, 0.5), (bool, 2), (np.float16, 1e5)):
        with pytest.raises(ValueError, match="cannot hold"):
            as_type([value], Tensor("x", dtype, [1]))
