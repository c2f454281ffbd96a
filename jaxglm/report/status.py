"""Summaries and warnings about the statuses of the models in a batch."""

import pandas as pd

from jaxglm.errors import BatchWarning, emit_warning, format_list


def format_status_counts(status: pd.Series) -> str:
    """Format the number of models with each `status`, as in "98 ok, 2 separation"."""
    return ", ".join(f"{count:,} {name}" for name, count in status.value_counts().items())


def warn_failed_models(status: pd.Series, unit: str, consequence: str) -> bool:
    """Emit one BatchWarning for the models whose `status` is not "ok", and return whether there are any.

    `unit` is the plural noun for the models, such as "folds", and `consequence` is the last sentence of the message.
    """
    if not (is_failed := status.array != "ok").any():
        return False
    failures = status[is_failed]
    groups = failures.groupby(failures.to_numpy())
    details = "; ".join(f"{len(group):,} {name} ({format_list(group.index)})" for name, group in groups)
    emit_warning(
        f"{len(failures):,} of {len(status):,} {unit} are not ordinary fits: {details}. {consequence}", BatchWarning
    )
    return True
