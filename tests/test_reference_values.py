"""Every metric and reward, and short runs of both presets, against pinned values."""

import pytest
from reference_values import COMPUTATIONS, assert_matches_reference


@pytest.mark.parametrize("compute", COMPUTATIONS)
def test_values_match_reference(compute):
    assert_matches_reference(compute())
