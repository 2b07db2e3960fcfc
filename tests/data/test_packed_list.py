"""A packed list reads like the list that it was made from."""

import pickle

import pytest

from onert_train.data.packed_list import PackedList

ITEMS = ["a", "", "\ud83d é", ("row", [1, 2]), {"role": "user"}]


@pytest.mark.parametrize(
    "index", [slice(None), slice(1, 3), slice(4, 2), slice(-2, 99), slice(None, None, -1)]
)
def test_slices_and_views_have_the_items_of_a_list(index):
    packed = PackedList(ITEMS)
    assert list(packed[index]) == ITEMS[index]
    assert list(packed.map(len)[index].map(str)) == [str(len(item)) for item in ITEMS[index]]


def test_items_are_found_by_position_also_in_a_pickled_copy():
    packed = pickle.loads(pickle.dumps(PackedList(ITEMS)))
    assert [packed[index] for index in range(-5, 5)] == ITEMS * 2
    with pytest.raises(IndexError):
        packed[5]


def test_a_list_on_disk_keeps_its_items_and_frees_their_memory():
    items = [f"{number:4096}" for number in range(1000)]
    packed = PackedList(items)
    packed.move_to_disk()
    assert list(packed) == items
    assert packed.resident_bytes < 2 << 20
