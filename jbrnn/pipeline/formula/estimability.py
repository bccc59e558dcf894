"""Which columns of the fixed effects follow from others, without a dense model matrix.

The widest term's columns share no row, so they are independent and are projected out at once. So is
a second very wide factor, which loses one level in each connected part of the two factors' graph.
The other columns are then tried in the formula's order, and each that adds nothing is dropped.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from jbrnn.networks import fixed
from jbrnn.pipeline.formula import coding
from jbrnn.pipeline.formula.coding import Entries

WIDE = 40  # A term of more columns is solved for within the sparse equations.
MOST_OTHER_COLUMNS = 3000


class Estimable(NamedTuple):
    """Which of each term's columns are kept, and what takes all fixed effects out of vectors."""

    is_kept: list[np.ndarray]
    residuals: Callable[[np.ndarray], np.ndarray]


def of(terms: list[Entries], has_intercept: bool, n: int) -> Estimable:
    """Returns the estimable columns of some terms beside any intercept, which is always kept."""
    is_kept = [_has_entries(term) for term in terms]
    projected = _widest(terms, has_intercept)
    absorbed = [_matrix(terms[t], is_kept[t]) for t in projected[:1]]
    others = [t for t in range(len(terms)) if t not in projected]
    constant = [sparse.csc_array(np.ones((n, 1)))] * has_intercept
    if projected and has_intercept and _is_factor(terms[projected[0]]):
        absorbed = _with_intercept(terms[projected[0]], is_kept[projected[0]])
        constant = []
    if len(projected) > 1:
        first, second = (terms[t] for t in projected)
        is_kept[projected[1]] &= _beside(first, second)
        absorbed.append(_matrix(second, is_kept[projected[1]]))
    without_absorbed = _projection(_side_by_side(absorbed, n))

    # Centred numbers keep the digits that a large mean would take.
    parts = [_centred(terms[t]) if has_intercept else terms[t] for t in others]
    rest = _side_by_side([*constant, *map(_matrix, parts)], n)
    if rest.shape[1] > MOST_OTHER_COLUMNS:
        raise ValueError(
            f"Beside their two widest factors the fixed effects have {rest.shape[1]:,} columns, "
            f"and at most {MOST_OTHER_COLUMNS:,} can be checked. Make a term of many levels random."
        )
    norms = np.sqrt((rest**2).sum(axis=0))
    rest = rest @ sparse.diags_array(1 / np.where(norms > 0, norms, 1))
    factor, dependencies = fixed.dependent_in(without_absorbed.gram(rest))
    is_independent = ~np.isin(np.arange(rest.shape[1]), list(dependencies))
    ends = np.cumsum([len(constant), *(part.size for part in parts)])
    for t, start, end in zip(others, ends, ends[1:], strict=False):
        is_kept[t] = is_independent[start:end]

    def residuals(vectors: np.ndarray) -> np.ndarray:
        vectors = without_absorbed.residuals(vectors)
        coefficients = factor.T @ (factor @ (rest.T @ vectors))
        return vectors - without_absorbed.residuals(rest @ coefficients)

    return Estimable(is_kept, residuals)


class _Projection(NamedTuple):
    """What takes some independent columns B out of others, from `solve` for B'B."""

    columns: sparse.csc_array
    solve: Callable

    def residuals(self, vectors: np.ndarray) -> np.ndarray:
        return vectors - self.columns @ self.solve(self.columns.T @ vectors)

    def gram(self, others: sparse.csc_array) -> np.ndarray:
        """Returns the Gram matrix of their residuals."""
        products = self.columns.T @ others
        explained = products.T @ self.solve(products)
        return (others.T @ others).toarray() - sparse.csr_array(explained).toarray()


def _projection(columns: sparse.csc_array) -> _Projection:
    gram = sparse.csc_array(columns.T @ columns)
    if gram.nnz <= gram.shape[0]:
        inverse = sparse.diags_array(1 / gram.diagonal(), shape=gram.shape)
        return _Projection(columns, inverse.__matmul__)
    factors = linalg.splu(gram, "MMD_AT_PLUS_A", diag_pivot_thresh=0)
    return _Projection(columns, lambda rhs: factors.solve(sparse.csc_array(rhs).toarray()))


def _widest(terms: list[Entries], has_intercept: bool) -> list[int]:
    """Returns the one or two terms that are projected out, if any is wide."""
    by_size = sorted(range(len(terms)), key=lambda t: -terms[t].size)
    if not terms or terms[by_size[0]].size <= WIDE:
        return []
    two = [terms[t] for t in by_size[:2]]
    spans_constant = has_intercept or np.all(two[0].columns >= 0)
    is_needed = sum(terms[t].size for t in by_size[1:]) >= MOST_OTHER_COLUMNS
    if is_needed and spans_constant and all(map(_is_factor, two)):
        return by_size[:2]
    return by_size[:1]


def _with_intercept(term: Entries, is_kept: np.ndarray) -> list[sparse.csc_array]:
    """Returns a factor's columns with one for its other rows, which together span the intercept.

    If it has no other rows, its last column gives way to the intercept, and `is_kept` says so.
    """
    has_no_column = term.columns == coding.NO_COLUMN
    if has_no_column.any():
        return [_matrix(term), sparse.csc_array(has_no_column[:, None].astype(float))]
    is_kept[-1] = False
    return [_matrix(term)]


def _beside(first: Entries, second: Entries) -> np.ndarray:
    """Returns which columns of a factor are kept beside one whose columns span the intercept."""
    size = first.size + second.size + 2  # Each has one more node for its rows without a column.
    ends = first.columns + 1, first.size + second.columns + 2
    graph = sparse.coo_array((np.ones(len(first.columns)), ends), shape=(size, size))
    _, parts = csgraph.connected_components(graph, directed=False)
    of_reference, *of_columns = parts[first.size + 1 :]
    last_in_part = {part: column for column, part in enumerate(of_columns) if part != of_reference}
    return ~np.isin(np.arange(second.size), list(last_in_part.values()))


def _is_factor(term: Entries) -> bool:
    return bool(np.all(term.values == 1))


def _has_entries(term: Entries) -> np.ndarray:
    is_entry = (term.columns >= 0) & (term.values != 0)
    return np.bincount(term.columns[is_entry], minlength=term.size) > 0


def _centred(term: Entries) -> Entries:
    if term.size != 1 or np.any(term.columns < 0):
        return term
    return term._replace(values=(term.values - term.values.mean()) * (np.ptp(term.values) > 0))


def _matrix(term: Entries, is_kept: np.ndarray | None = None) -> sparse.csc_array:
    rows = np.flatnonzero(term.columns >= 0)
    shape = len(term.columns), term.size
    matrix = sparse.csc_array((term.values[rows], (rows, term.columns[rows])), shape=shape)
    return matrix if is_kept is None or is_kept.all() else matrix[:, is_kept]


def _side_by_side(matrices: list[sparse.csc_array], n: int) -> sparse.csc_array:
    return sparse.hstack([sparse.csc_array((n, 0)), *matrices], format="csc")
