"""The packing of a shared result, or of a map's."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from pglife._torch import parcels


def test_a_parcel_leaves_nothing_for_the_collector():
    """That would keep a GPU's memory for a while, and could crash Python 3.12."""
    gc.disable()
    try:
        value = torch.ones(2**16)
        copy = parcels.unpack(parcels.pack(value).copy())
        assert torch.equal(copy, value)
        storages = [StorageWeakRef(each.untyped_storage()) for each in (value, copy)]
        del value, copy
        assert [each.expired() for each in storages] == [True, True]
    finally:
        gc.enable()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("is_writable", [False, True])
def test_large_arrays_and_bytes_arrive_whole(order, is_writable):
    numpy = pytest.importorskip("numpy")
    array = numpy.arange(300.0 * 200).reshape(300, 200).copy(order)
    array.flags.writeable = is_writable
    data = bytes(range(256)) * 1000
    found, same = parcels.unpack(parcels.pack((array, data)).copy())
    assert numpy.array_equal(found, array)
    assert same == data
