import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neuroprofile.stats.by_class import benjamini_hochberg

pytestmark = pytest.mark.filterwarnings("error")


def test_benjamini_hochberg_skips_missing_tests():
    p = np.array([0.01, np.nan, 0.04])
    np.testing.assert_allclose(benjamini_hochberg(p), [0.02, np.nan, 0.04])
    assert p[0] == 0.01
    assert np.isnan(benjamini_hochberg([np.nan, np.nan])).all()


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.floats(0, 1), max_size=12))
def test_benjamini_hochberg_matches_its_definition(p):
    expected = [min(q * len(p) / sum(r <= q for r in p) for q in p if q >= own) for own in p]
    np.testing.assert_allclose(benjamini_hochberg(p), expected, atol=1e-300)
