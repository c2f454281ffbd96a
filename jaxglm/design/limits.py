"""Size limits of a model, far above realistic use and checked before any allocation."""

from jaxglm.errors import DataError

MAX_FORMULA_LENGTH = 20_000  # characters
MAX_NESTING = 100  # depth of brackets, calls and operators
MAX_TERMS = 5_000
MAX_PRODUCTS = 50_000  # pairs of terms multiplied while a formula is expanded
MAX_POLYNOMIAL_DEGREE = 100
MAX_SPLINE_COLUMNS = 1_000
MAX_COLUMNS = 1_000_000
MAX_COLUMNS_FOR_FEW_ROWS = 10_000  # above this, a formula needs two rows for each column
MAX_VECTOR_LENGTH = 10_000  # of a constant vector, such as the breaks of cut()
MAX_MATRIX_ELEMENTS = 1_000_000_000  # of an allocated matrix: 8 GB


def check_column_count(column_count: int, label: str, row_count: int | None = None) -> None:
    """Raise DataError, naming the term `label`, if `column_count` exceeds the limit for `row_count` rows."""
    limit = MAX_COLUMNS if row_count is None else min(max(row_count // 2, MAX_COLUMNS_FOR_FEW_ROWS), MAX_COLUMNS)
    if column_count > limit:
        raise DataError(
            f"With {label!r} the model has {column_count:,} columns, and the limit for these rows is {limit:,}. "
            "Remove identifiers, merge rare levels or use fewer interactions."
        )


def check_matrix_size(row_count: int, column_count: int) -> None:
    """Raise DataError if a dense matrix of `row_count` by `column_count` would exceed `MAX_MATRIX_ELEMENTS`."""
    if row_count * column_count > MAX_MATRIX_ELEMENTS:
        raise DataError(
            f"A matrix of {row_count:,} rows by {column_count:,} columns exceeds the limit of "
            f"{MAX_MATRIX_ELEMENTS:,} elements. Use fewer columns, or merge identical rows and pass frequencies=."
        )
