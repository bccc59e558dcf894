"""A dataset's training rows as a fit takes them: encoded, distinct and in a fixed order."""

from typing import NamedTuple

import numpy as np

from jbrnn.latent.henderson import LEAST_SHARE
from jbrnn.networks import fixed
from jbrnn.pipeline import architecture
from jbrnn.pipeline.dataset import Dataset
from jbrnn.pipeline.predictions import Rows
from jbrnn.pipeline.recipe import Recipe
from jbrnn.tables.encoding import distinct, learning, spare_features
from jbrnn.tables.encoding.distinct import Merged
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.encoding.spare_features import Widths
from jbrnn.tables.messages import listed, note, setting
from jbrnn.tables.table import Table


class Design(NamedTuple):
    """What is fitted.

    Attributes:
        data, recipe: What it was made from.
        encoder: With all that it has learned from the training rows.
        rows: Those rows, in the table's order.
        merged: The distinct ones among them.
        x: The features of those.
        least_rows: How many rows to fill them up to at least, so that folds share one shape.
        left_out: The features of a fold's other rows, which give sparse equations one pattern.
    """

    data: Dataset
    recipe: Recipe
    encoder: Encoder
    rows: np.ndarray
    merged: Merged
    x: np.ndarray
    least_rows: int = 2
    left_out: np.ndarray | None = None

    @classmethod
    def of(cls, data: Dataset, recipe: Recipe) -> "Design":
        """Learns the encoder from all rows that have a target, with notes on what it leaves out."""
        rows = data.rows
        if data.encoder.means is not None:  # It is that of a model to be continued.
            x = data.encoder.encode(data.table, rows)
            merged = _merged(data, recipe, rows, x)
            return cls(data, recipe, data.encoder, rows, merged, x[merged.firsts])
        has_matrices = bool(data.herd and data.herd.matrices)
        if recipe.is_automatic and not recipe.describes_a_network and not has_matrices:
            data = data._replace(encoder=learning.with_codes(data.encoder, data.table, rows))
        design = cls._learned(data, recipe, rows, None)
        learning.review(design.encoder, data.table, rows)
        _require_estimable(design.encoder, data.table, design.x, len(rows))
        _require_resolved(design)
        return design

    def on(self, rows: np.ndarray) -> "Design":
        """Returns the design that some of the rows would give alone, but with this one's widths."""
        return self._learned(self.data, self.recipe, rows, Widths.of(self.encoder))

    @property
    def has_sparse_terms(self) -> bool:
        rows = len(self.data.rows)
        return architecture.has_sparse_terms(self.recipe, self.encoder, self.data.herd, rows)

    @property
    def y(self) -> np.ndarray:
        """The targets of the distinct rows."""
        return self.data.y[self.rows[self.merged.firsts]]

    @property
    def noise(self) -> np.ndarray | None:
        """Their known variances."""
        if self.data.noise is None:
            return None
        return self.data.noise[self.rows[self.merged.firsts]]

    def training_rows(self) -> Rows:
        """Returns the training rows in the table's order, to be predicted."""
        return self._with_features(self.rows, self.x[self.merged.by_row])

    def other_rows(self, rows: np.ndarray, *, quietly: bool = False) -> Rows:
        """Returns other rows of the table, to be predicted."""
        # An animal without a record has no fixed effects either, and takes their means.
        encoder = self.encoder.with_impute(True if self.data.herd else None)
        if quietly:
            return self._with_features(rows, encoder.finished(encoder.raw(self.data.table, rows)))
        return self._with_features(rows, encoder.encode(self.data.table, rows))

    def confounded(self, is_seen: np.ndarray | slice = slice(None)) -> list[int]:
        """Returns the features of fixed effects that follow from others in these distinct rows."""
        return list(_dependent(self.encoder, self.x[is_seen]))

    def _with_features(self, rows: np.ndarray, x: np.ndarray) -> Rows:
        noise = None if self.data.noise is None else self.data.noise[rows]
        return Rows(x, self.encoder.gaps(self.data.table, rows), self.data.y[rows], noise)

    @classmethod
    def _learned(
        cls, data: Dataset, recipe: Recipe, rows: np.ndarray, widths: Widths | None
    ) -> "Design":
        encoder = learning.from_rows(
            data.encoder,
            data.table,
            rows,
            data.weights[rows],
            indicate=recipe.takes_indicators,
            cycles=recipe.takes_cycles,
        )
        if recipe.takes_spare_features:
            encoder = spare_features.with_blocks_first(encoder, widths)
        raw = encoder.raw(data.table, rows)
        merged = _merged(data, recipe, rows, raw)
        raw = raw[merged.firsts]
        if widths is None and recipe.takes_spare_features:
            widths = spare_features.rounded(encoder, raw)
        if widths is not None:
            encoder, raw = spare_features.filled_up(encoder, raw, widths)
        encoder = encoder.with_means(raw, merged.weights).with_spreads(raw)
        return cls(data, recipe, encoder, rows, merged, encoder.finished(raw))


def _merged(data: Dataset, recipe: Recipe, rows: np.ndarray, x: np.ndarray) -> Merged:
    """R's brnn has no weights, and each record of an animal is an observation of its own."""
    if recipe.as_in_r or data.encoder.animals:
        return Merged.as_they_are(data.weights[rows])
    y = data.y[rows]
    if data.noise is not None:
        y = np.hstack([y, data.noise[rows]])
    return distinct.merged(x, y, data.weights[rows])


def _dependent(encoder: Encoder, x: np.ndarray) -> dict[int, list[int]]:
    """Returns the features of fixed effects that follow from others, each with those."""
    features = np.array(encoder.fixed_features, int)
    columns = x[:, features]
    taken_up = {}
    for name in encoder.absorbed:
        (position,) = encoder.positions[name]
        within = _within_levels(columns, x[:, position])
        is_taken_up = np.ptp(within, axis=0) <= 1e-9 * np.ptp(columns, axis=0)
        taken_up = {j: [position] for j in features[is_taken_up & (np.ptp(columns, axis=0) > 0)]}
        columns = np.where(is_taken_up, 0, within)
    dependent = fixed.dependent(columns)
    return taken_up | {features[j]: features[others].tolist() for j, others in dependent.items()}


def _within_levels(columns: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Returns the columns less their means in each level."""
    _, levels, counts = np.unique(codes, return_inverse=True, return_counts=True)
    totals = np.zeros((len(counts), columns.shape[1]))
    np.add.at(totals, levels, columns)
    return columns - (totals / counts[:, None])[levels]


def _require_estimable(encoder: Encoder, table: Table, x: np.ndarray, rows: int) -> None:
    """Checks the fixed effects among the features of that many training rows."""
    for j, others in _dependent(encoder, x).items():
        columns = dict.fromkeys(encoder.sources[i].column for i in others)
        raise ValueError(
            f"{table.path}: the fixed effects are confounded. {encoder.features[j]!r} follows from "
            f"{listed(columns)}. Leave {encoder.sources[j].column!r} or another out of "
            f"{setting('fixed')}, or make it {setting('random')}."
        )
    count = len(encoder.fixed_features) + sum(len(known) - 1 for known in encoder.absorbed.values())
    if count and count + 2 > rows:
        raise ValueError(f"{table.path}: {count:,} fixed effects are too many for {rows:,} rows.")
    for name in set(encoder.fixed).intersection(encoder.numeric).difference(encoder.dates):
        values = np.unique(table.column(name)[~np.isnan(table.column(name))])
        if 2 < len(values) <= min(30, rows / 5) and not np.any(values % 1):
            note(
                f"{setting('fixed')}: {name!r} has one slope. If its numbers name levels, add "
                f"{setting('categorical', name)}."
            )


def _require_resolved(design: Design) -> None:
    """Refuses a trait of which an absorbed effect leaves so little that it drowns in rounding."""
    encoder = design.encoder
    for name in encoder.absorbed:
        (position,) = encoder.positions[name]
        for trait in design.y.reshape(len(design.x), -1).T:
            is_seen = ~np.isnan(trait)
            columns = np.c_[trait, design.x[:, encoder.fixed_features]][is_seen]
            y, others = np.hsplit(_within_levels(columns, design.x[is_seen, position]), [1])
            coefficients, *_ = np.linalg.lstsq(others, y)
            if np.var(y - others @ coefficients) < LEAST_SHARE * np.var(trait[is_seen]):
                raise ValueError(
                    f"{design.data.table.path}: {name!r} and the other fixed effects leave under "
                    f"{LEAST_SHARE:g} of a target's variance, which is too little to divide "
                    "accurately. Subtract their rough values from it first, and keep them in "
                    f"{setting('fixed')}."
                )
