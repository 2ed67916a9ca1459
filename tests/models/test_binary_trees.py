"""The compiled walk of binary trees, against a plain descent."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rankstream.models.trees.binary_trees import BinaryTrees
from rankstream.models.trees.split_tests import Split

COLUMNS = 3


def random_tree(generator, leaves):
    """The last column holds categories."""
    tree, open_places = [generator.normal()], [0]
    for _ in range(leaves - 1):
        place, column = open_places.pop(generator.integers(len(open_places))), int(generator.integers(COLUMNS))
        children, missing_goes_right = (len(tree), len(tree) + 1), bool(generator.integers(2))
        if column == COLUMNS - 1:
            categories = tuple(generator.choice(40, generator.integers(20), replace=False).tolist())
            tree[place] = Split(column, *children, missing_goes_right=missing_goes_right, categories=categories)
        else:
            threshold = round(generator.normal(), 3)
            tree[place] = Split(column, *children, threshold, missing_goes_right, generator.random() < 0.2)
        tree += generator.normal(size=2).tolist()
        open_places += children
    return tree


def leaf_of(tree, row):
    node = tree[0]
    while isinstance(node, Split):
        value = row[node.column]
        if math.isnan(value) or (node.zero_is_missing and value == 0):
            goes_right = node.missing_goes_right
        else:
            goes_right = value > node.threshold if node.categories is None else value not in node.categories
        node = tree[node.right if goes_right else node.left]
    return node


@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**32),
    sizes=st.lists(st.sampled_from([1, 2, 31, 256, 257, 1_500]), min_size=1, max_size=9),
    rows=st.sampled_from([1, 7, 128, 300]),
    classes=st.integers(1, 3),
)
def test_the_sums_are_exact_for_any_trees_and_rows(seed, sizes, rows, classes):
    generator = np.random.default_rng(seed)
    trees, dimensions = [random_tree(generator, size) for size in sizes], [n % classes for n in range(len(sizes))]
    matrix = generator.normal(size=(COLUMNS, rows)).round(3)
    matrix[-1] = generator.integers(-2, 50, rows)
    matrix[generator.random(matrix.shape) < 0.1] = 0
    matrix[generator.random(matrix.shape) < 0.1] = np.nan
    expected = np.zeros((max(dimensions) + 1, rows))
    for tree, dimension in zip(trees, dimensions, strict=True):
        expected[dimension] += [leaf_of(tree, row) for row in matrix.T.tolist()]
    assert BinaryTrees(trees, COLUMNS, dimensions).sums(matrix).tolist() == expected.tolist()
