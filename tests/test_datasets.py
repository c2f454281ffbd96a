"""The bundled data sets."""

import pandas as pd
import pytest
from support import load_reference_data

from jaxglm import datasets


@pytest.mark.parametrize(("name", "author"), [("quine", "Aitkin"), ("iris", "Fisher"), ("ships", "Nelder")])
def test_data_sets_equal_the_r_exports_and_include_a_credit(name, author):
    frame = datasets.load(name)
    pd.testing.assert_frame_equal(frame, load_reference_data(f"{name}.csv"))
    assert author in frame.attrs["credit"]


def test_unknown_name_raises_with_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'quine'"):
        datasets.load("quin")
