"""Conversion of formulas and data frames to design matrices, with NumPy and pandas only.

`syntax` parses R's grammar and `formula` expands the tree into terms. `frames`, `conversion` and `columns` read the
data, `evaluate` computes variables from it with the allowed `functions`, and `matrix` encodes them as columns.
`reading` selects the rows of the `observations`, and `retention` determines which data a result retains.
"""

from jaxglm.design.columns import Factor
from jaxglm.design.counterfactual import CounterfactualRows
from jaxglm.design.frames import ColumnLike, FrameLike, read_pair
from jaxglm.design.matrix import Design, Term
from jaxglm.design.observations import NewRows, Observations, Response
from jaxglm.design.reading import read_arrays, read_formula

__all__ = [
    "ColumnLike",
    "CounterfactualRows",
    "Design",
    "Factor",
    "FrameLike",
    "NewRows",
    "Observations",
    "Response",
    "Term",
    "read_arrays",
    "read_formula",
    "read_pair",
]
