import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch._core.shape import Extent, Point, Shape, Slice
from monarch._core.value_mesh import ValueMesh

GRID = Shape.of({"hosts": 2, "gpus": 4})


@given(st.lists(st.integers(1, 6), max_size=4), st.data())
def test_slicing_agrees_with_numpy(sizes, data):
    shape = Shape.of({f"d{i}": size for i, size in enumerate(sizes)})
    total = len(shape)
    array = np.arange(total).reshape(sizes)
    for _ in range(3):
        choices = {}
        for label, size in shape.sizes.items():
            start = data.draw(st.integers(0, size - 1))
            stop, step = data.draw(st.integers(start + 1, size + 2)), data.draw(st.integers(1, 3))
            options = [slice(start, stop, step), slice(start - size, None), start]
            choices[label] = data.draw(st.sampled_from(options))
        shape, array = shape.slice(**choices), np.asarray(array[tuple(choices.values())])
        ranks = array.ravel().tolist()
        assert shape.ranks() == ranks == [shape.rank_at(i) for i in range(len(shape))]
        assert shape.ndslice.sizes == array.shape
        for rank in range(-1, total + 1):
            assert shape.index_of(rank) == (ranks.index(rank) if rank in ranks else None)
        assert {pickle.loads(pickle.dumps(shape))} == {shape}


def test_split_rename_and_flatten_keep_the_ranks():
    split = GRID.split(gpus=("dp", "tp"), tp=2)
    assert split.sizes == {"hosts": 2, "dp": 2, "tp": 2}
    assert split.slice(tp=1).ranks() == [1, 3, 5, 7]
    assert GRID.slice(gpus=slice(0, 4, 2)).split(gpus=("a", "b"), a=2).ranks() == [0, 2, 4, 6]
    assert GRID.rename(hosts="gpus", gpus="hosts").sizes == {"gpus": 2, "hosts": 4}
    assert GRID.slice(hosts=slice(1, 2)).flatten("all").ranks() == [4, 5, 6, 7]
    assert GRID.slice(hosts=1, gpus=2).flatten("one").ranks() == [6]


@pytest.mark.parametrize(
    ("action", "error", "phrase"),
    [
        (lambda: GRID.slice(cpus=0), TypeError, "does not have dimension labeled"),
        (lambda: GRID.slice(gpus=4), IndexError, "index out of range"),
        (lambda: GRID.slice(gpus=-1), IndexError, "index out of range"),
        (lambda: GRID.slice(gpus=slice(2, 2)), ValueError, "empty range"),
        (lambda: GRID.slice(gpus=slice(None, None, -1)), ValueError, "negative step"),
        (lambda: GRID.slice(gpus="0"), TypeError, "an int or a slice"),
        (lambda: GRID.split(gpus=("a", "b")), ValueError, "Cannot infer size"),
        (lambda: GRID.split(gpus=("a", "b"), a=3), ValueError, "not evenly divided"),
        (lambda: GRID.split(gpus=("a", "b"), a=2, b=4), ValueError, "not evenly divided"),
        (lambda: GRID.split(gpus=("a", "b"), a=2, c=2), ValueError, "unused size constraints"),
        (lambda: GRID.split(gpus=("a", "b"), a=0), ValueError, "at least 1"),
        (lambda: GRID.rename(gpus="hosts"), ValueError, "Duplicate dimension name"),
        (lambda: GRID.slice(gpus=slice(2)).flatten("x"), ValueError, "cannot flatten sparse mesh"),
        (lambda: Shape.of({"gpus": 0}), ValueError, "at least 1"),
        (lambda: Shape.of({"gpus": 2.0}), TypeError, "must be an int"),
        (lambda: Shape.of(8), TypeError, "a dict such as"),
        (lambda: Slice(0, [2, 2], [1, 1]), ValueError, "some rank twice"),
        (lambda: Point(8, GRID), ValueError, "out of range"),
    ],
)
def test_mistakes_are_named(action, error, phrase):
    with pytest.raises(error, match=phrase):
        action()


def test_a_huge_view_pickles_small():
    view = Shape.of({"hosts": 100_000, "gpus": 8}).slice(hosts=slice(5, None, 3))
    assert len(pickle.dumps(view)) < 150


@given(st.sets(st.integers(0, 40)))
def test_runs_cover_a_list_of_ranks(ranks):
    assert [rank for run in Slice.from_list(ranks) for rank in run] == sorted(ranks)


def test_points_and_extents_are_mappings():
    extent = Extent(["a", "b"], [2, 2])
    point = Point(1, extent)
    assert (extent, extent.labels, extent.nelements) == ({"a": 2, "b": 2}, ["a", "b"], 4)
    assert (point, len(point), point.size("b"), len(point.shape)) == ({"a": 0, "b": 1}, 2, 2, 4)
    assert str(point) == "{'a': 0/2, 'b': 1/2}"
    assert {pickle.loads(pickle.dumps(point))} == {point}
    assert "c" not in point
    for error in (KeyError, ValueError):
        with pytest.raises(error, match="not found"):
            point["c"]


def test_value_mesh_of_a_sparse_view_reshapes():
    values = ValueMesh(GRID.slice(gpus=slice(1, None, 2)), list("abcd"))
    assert values.item(gpus=0, hosts=1) == values.get(2) == "c"
    assert values.slice(gpus=1).values() == ["b", "d"]
    assert values.slice(gpus=1).slice(hosts=1).item() == "d"
    assert values.flatten("rank").slice(rank=slice(1, 3)).values() == ["b", "c"]
    assert list(values)[1] == ({"hosts": 0, "gpus": 1}, "b")
    assert list(pickle.loads(pickle.dumps(values))) == list(values)
    assert (values.size(), values.size("gpus"), values.size(["hosts", "gpus"])) == (4, 2, 4)


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda values: values.item(hosts=0), KeyError),
        (lambda values: values.item(hosts=0, gpus=0, more=0), KeyError),
        (lambda values: values.item(hosts=0, gpus=4), IndexError),
        (lambda values: values.get(-1), IndexError),
        (lambda values: values.size("cpus"), KeyError),
        (lambda values: values[0], TypeError),
    ],
)
def test_value_mesh_refuses_bad_coordinates(action, error):
    with pytest.raises(error):
        action(ValueMesh(GRID, list(range(8))))


def test_a_value_mesh_from_ranks_in_any_order():
    pairs = [(rank, rank * 10) for rank in reversed(range(8))]
    assert ValueMesh.from_indexed(GRID, pairs).item(hosts=1, gpus=2) == 60
    assert ValueMesh.from_indexed(Shape.unity(), [(0, "only")]).item() == "only"
    with pytest.raises(ValueError, match=r"Ranks \[7\] are missing"):
        ValueMesh.from_indexed(GRID, pairs[1:])
