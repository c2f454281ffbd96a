"""matplotlib's types as aliases, so that evaluating an annotation, as tab completion does, imports nothing."""

from collections.abc import Sequence

import numpy as np
lazy from matplotlib import axes, figure

type Axes = axes.Axes
type Figure = figure.Figure
type AxesLike = Axes | Sequence[Axes] | np.ndarray  # one `Axes` for each panel, as from `pyplot.subplots`
