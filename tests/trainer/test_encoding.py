import io
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from restrike.state import encoding
from support import sweeps

KEYS = st.text() | st.integers() | st.tuples(st.integers()) | st.just("restrike.type")
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**130), 2**130),
    st.floats(),
    st.text(),
    st.binary(),
    st.sets(st.integers(), max_size=1),
    st.integers(0, 2**70).map(lambda start: list(range(start, start + 300))),
    st.floats(width=32).map(np.float32),
    arrays.arrays(
        st.sampled_from(["uint32", "float16", "bool", "<U3", ">i8"]), arrays.array_shapes(min_dims=0, min_side=0)
    ),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.lists(inner).map(lambda items: deque(items, 50)),
        st.dictionaries(KEYS, inner),
        st.dictionaries(st.text(), inner).map(OrderedDict),
        st.dictionaries(KEYS, inner).map(lambda items: defaultdict(list, items)),
        st.text().map(Counter),
    ),
    max_leaves=8,
)


@settings(max_examples=sweeps.examples(150), derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_state_comes_back_whole_under_weights_only(value):
    file = io.BytesIO()
    torch.save(encoding.encode(value), file)
    file.seek(0)
    assert repr(encoding.decode(torch.load(file, weights_only=True))) == repr(value)
