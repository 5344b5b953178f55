"""Seeded choices for the property tests."""

import numpy as np
from hypothesis import strategies as st

# One seed decides everything, so that sizes are spread evenly rather than kept small.
seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def pick(random, *choices):
    return choices[random.integers(len(choices))]
