"""Hypothesis strategies for Gymnasium's spaces."""

import numpy as np
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    MultiBinary,
    MultiDiscrete,
    OneOf,
    Sequence,
    Text,
    Tuple,
)
from hypothesis import strategies as st

_shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
_boxes = st.one_of(
    st.builds(Box, st.just(-1), st.just(2), _shapes, st.sampled_from([np.float32, np.int16])),
    st.builds(Box, st.just(-np.inf), st.just(np.inf), _shapes, st.just(np.float64)),
    st.builds(Box, st.just(0), st.just(1), _shapes, st.sampled_from([np.uint8, np.bool_])),
)
_discretes = st.builds(Discrete, st.integers(1, 300), start=st.integers(-2, 2))
_leaf_spaces = st.one_of(
    _boxes,
    _discretes,
    st.builds(MultiDiscrete, st.sampled_from([[2], [3, 4], [[2, 3], [4, 5]]])),
    st.builds(MultiBinary, st.sampled_from([1, 5, (2, 3)])),
    st.builds(Text, st.integers(1, 6), min_length=st.just(0), charset=st.just("ab é😀\n")),
    st.builds(Graph, st.builds(Box, *map(st.just, (0, 1, (2,)))), st.none() | _discretes),
)
spaces = st.recursive(
    _leaf_spaces,
    lambda subspaces: st.one_of(
        st.builds(Tuple, st.lists(subspaces, min_size=1, max_size=3)),
        st.builds(Dict, st.dictionaries(st.sampled_from("zab"), subspaces, min_size=1)),
        st.builds(OneOf, st.lists(subspaces, min_size=1, max_size=2)),
        st.builds(Sequence, subspaces),
        st.builds(Sequence, _discretes, stack=st.just(True)),
    ),
    max_leaves=4,
)
