"""Three small classic data sets, for examples and first experiments."""

from importlib import resources
from typing import Literal

import pandas as pd

from jaxglm.errors import check_choice

_CREDITS = {
    "quine": "S. Quine, in Aitkin (1978); from the R package MASS (GPL-2 or GPL-3).",
    "iris": "Anderson (1935) and Fisher (1936); from the R package datasets (GPL-2 or GPL-3).",
    "ships": "McCullagh and Nelder (1983); from the R package MASS (GPL-2 or GPL-3).",
}


def load(name: Literal["quine", "iris", "ships"]) -> pd.DataFrame:
    """Load a bundled data set.

    Parameters
    ----------
    name : {"quine", "iris", "ships"}
        The data set:

        - "quine": days absent from school for 146 children in New South Wales.
          S. Quine, in Aitkin (1978), from the R package MASS.
        - "iris": sepal and petal sizes of 150 flowers of three species.
          Anderson (1935) and Fisher (1936), from the R package datasets.
        - "ships": damage incidents and months of service for the 34 groups of ships with nonzero service.
          McCullagh and Nelder (1983), from the R package MASS.

    Returns
    -------
    pandas.DataFrame
        A new frame on each call, with its source and licence in `attrs["credit"]`.

    Raises
    ------
    ValueError
        If `name` is unknown.

    Examples
    --------
    >>> load("quine").shape
    (146, 5)
    """
    check_choice("data set", name, _CREDITS)
    with resources.files(__name__).joinpath(f"{name}.csv").open("rb") as file:
        frame = pd.read_csv(file)
    frame.attrs["credit"] = _CREDITS[name]
    return frame
