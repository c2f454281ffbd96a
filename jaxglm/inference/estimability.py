"""Estimability of coefficients and contrasts in a design with aliased columns."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from jaxglm.design import Design
from jaxglm.errors import format_list
from jaxglm.linalg.basis import Basis, compute_gram_schmidt_basis

_RELATIVE_TOLERANCE = 1e-7


@dataclass(frozen=True, eq=False)
class Aliasing:
    """The linear dependencies among the columns of a design."""

    aliased: np.ndarray  # (p,)
    weights: sparse.csr_array  # (p, p): an aliased column j equals X @ weights[:, j]; the other columns are zero
    column_norms: np.ndarray

    @property
    def confounded(self) -> np.ndarray:
        """The mask of the retained columns whose coefficients include the effect of an aliased column."""
        return self.find_confounded_with(self.aliased)

    def find_confounded_with(self, column_mask: np.ndarray) -> np.ndarray:
        """Return the mask of the retained columns on which the aliased columns in `column_mask` depend."""
        return abs(self.weights) @ column_mask > 0

    def find_violations(self, contrasts: np.ndarray) -> np.ndarray:
        """Return the mask of the aliased columns that make a row of `contrasts` non-estimable."""
        residuals = contrasts @ self.weights - contrasts * self.aliased
        return (np.abs(residuals) > _RELATIVE_TOLERANCE * (np.abs(contrasts) @ abs(self.weights))).any(axis=0)

    def build_estimable_contrasts(self, column_mask: np.ndarray) -> np.ndarray:
        """Return a basis of the estimable contrasts that use only the columns in `column_mask`."""
        retained = np.flatnonzero(column_mask & ~self.aliased)
        weights = self.weights[retained]
        constrained = np.flatnonzero(~column_mask & (abs(weights).sum(axis=0) > 0))
        null_vectors = np.eye(len(retained))
        if len(constrained):
            constraints = weights[:, constrained].toarray() / self.column_norms[constrained]
            dependencies = find_aliasing(compute_gram_schmidt_basis(constraints.T, _RELATIVE_TOLERANCE))
            null_vectors = (null_vectors - dependencies.weights.toarray().T)[dependencies.aliased]
        contrasts = null_vectors @ weights * column_mask
        contrasts[:, retained] = null_vectors
        return contrasts


def find_aliasing(basis: Basis) -> Aliasing:
    """Return the dependencies in `basis`, without the weights that a scale-invariant test finds negligible."""
    shape, aliased_indices = (len(basis.aliased),) * 2, np.flatnonzero(basis.aliased)
    if not len(aliased_indices):
        return Aliasing(basis.aliased, sparse.csr_array(shape), np.ones(shape[0]))
    column_norms = np.sqrt((basis.factor**2).sum(axis=0))
    condition_numbers = column_norms * np.sqrt((basis.transform**2).sum(axis=1))
    entries = sparse.coo_array(basis.transform @ basis.factor[:, aliased_indices])
    rows, columns = entries.row, aliased_indices[entries.col]
    tolerances = np.minimum(1e-10 * condition_numbers[rows], 1e-4)
    is_nonzero = np.abs(entries.data) * column_norms[rows] > tolerances * column_norms[columns]
    weights = sparse.csr_array((entries.data[is_nonzero], (rows[is_nonzero], columns[is_nonzero])), shape)
    return Aliasing(basis.aliased, weights, column_norms)


def find_nested_columns(design: Design, aliasing: Aliasing) -> np.ndarray:
    """Return the mask of the columns that a partly aliased term absorbs, as `donor` absorbs `ill` if nested in it.

    A fully aliased term is only redundant, and an interaction with an empty cell contains its main effects.
    """
    is_nested = np.zeros(len(aliasing.aliased), bool)
    for term in design.terms if aliasing.weights.nnz else ():
        if aliasing.aliased[term.columns].any() and not aliasing.aliased[term.columns].all():
            is_confounded = aliasing.find_confounded_with(_build_column_mask(design, term.columns))
            for other in design.terms:
                if not other.variables <= term.variables and is_confounded[other.columns].any():
                    column_mask = _build_column_mask(design, other.columns)
                    is_nested |= column_mask & (not len(aliasing.build_estimable_contrasts(column_mask)))
    return is_nested


def _build_column_mask(design: Design, columns: slice) -> np.ndarray:
    """Return the mask of the range `columns` of `design`."""
    mask = np.zeros(design.shape[1], bool)
    mask[columns] = True
    return mask


def list_terms(design: Design, column_mask: np.ndarray) -> str:
    """Return the comma-separated labels of the terms that have a column in `column_mask`."""
    return format_list([term.label for term in design.terms if column_mask[term.columns].any()], max_items=12)


def describe_confounding(design: Design, aliasing: Aliasing) -> str:
    """Return a sentence that names the confounded coefficients and the aliased columns that they include."""
    names, has_dependencies = np.array(design.names), abs(aliasing.weights).sum(axis=0) > 0
    return (
        f"Confounded with {format_list(names[has_dependencies], max_items=20)}, so not estimable separately: "
        f"{format_list(names[aliasing.confounded], max_items=20)}."
    )
