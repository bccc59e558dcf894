"""What a command found, as text or as JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

import jbrnn
from jbrnn.tables.encoder import Encoder
from jbrnn.tables.messages import listed
from jbrnn.tables.table import Table

if TYPE_CHECKING:
    from jbrnn.cli.herds import Herd

_TITLES = {
    "rows": "rows",
    "rmse": "RMSE",
    "correlation": "correlation",
    "adjusted_correlation": "adjusted",
    "accuracy": "accuracy",
    "log_loss": "log loss",
    "coverage": "in interval",
}
_OF_COLUMNS = (
    *("inputs", "categories", "identifiers", "targets"),
    *(
        "dates",
        "cycles",
        "booleans",
        "units",
        "indicators",
        "ignored",
        "fixed",
        "exposure",
        "noise",
    ),
)
_FORMATS = {"rows": ",", "accuracy": ".1%", "coverage": ".1%", "rmse": ".5g"}


class Report:
    """Each part is added both ways."""

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}
        self.parts: list[str] = []

    def add(self, text: str = "", **facts: Any) -> None:
        self.facts |= facts
        self.parts += filter(None, [text])

    def data(
        self,
        table: Table,
        encoder: Encoder,
        rows: np.ndarray,
        matched: str = "",
        herd: "Herd | None" = None,
    ) -> None:
        """How the table was understood. `rows` are those that are fitted."""
        facts = {**herd.facts} if herd else {}
        markers = list(herd.source.inputs) if herd and herd.reference else []
        filled = int(encoder.gaps(table, rows).sum()) + facts.get("missing_calls", 0)
        inputs = [name for name in encoder.inputs if name not in encoder.effects]
        animals = (
            f"{facts['animals']:,}, {facts['recorded']:,} of them with records"
            if encoder.animals
            else ""
        )
        units = ", ".join(f"{name!r} in {unit}" for name, unit in [*encoder.units.items()][:8])
        lines = {
            "rows": f"{len(table):,}"
            + f", {len(rows):,} of them fitted" * (len(rows) < len(table)),
            "animals": animals,
            "markers": f"{len(markers):,}, of {facts['genotyped']:,} animals" if markers else "",
            "pedigree": f"{facts['in_pedigree']:,} animals, {facts['founders']:,} of them founders"
            if "founders" in facts
            else "",
            "inputs": listed(inputs, 6) if table.named else f"{len(inputs):,}",
            "fixed": listed(encoder.fixed),
            "random": ", ".join(
                f"{name!r} with {len(own):,} levels" for name, own in encoder.levels.items()
            ),
            "categories in": listed(encoder.categories, 6),
            "dates, as days": listed(encoder.dates),
            "their cycles": "; ".join(
                f"{', '.join(cycles)} of {name!r}" for name, cycles in encoder.cycles.items()
            ),
            "true as 1 in": listed(encoder.booleans),
            "units dropped": units,
            "identifiers": listed(encoder.identifiers),
            "target": listed(encoder.targets),
            "matched by": matched,
            "weights": listed(filter(None, [encoder.weights])),
            "exposure": listed(filter(None, [encoder.exposure])),
            "known variances": listed(encoder.noise),
            "gaps": f"{filled:,} filled with means" * (filled > 0),
            "gaps marked in": listed(encoder.indicators, 6),
            "empty": listed(encoder.ignored),
        }
        if encoder.levels and inputs:
            self.add(
                f"Inputs beside the random effects: {listed(inputs, 30)}. The variances are what "
                "these leave unexplained. To leave one out, pass --drop."
            )
        self.add(
            _block(table.path + ", without a header" * (not table.named), lines),
            data={"rows": len(table), "fitted": len(rows), "imputed": filled}
            | {name: getattr(encoder, name) for name in _OF_COLUMNS}
            | {"inputs": [*markers, *encoder.inputs], "random": list(encoder.levels)}
            | facts,
        )

    def matrix(self, path: str, x: np.ndarray, encoder: Encoder) -> None:
        """`data`, for an array that was taken as it is."""
        self.add(
            _block(path, {"rows": f"{len(x):,}", "inputs": f"{x.shape[1]:,}, in {x.dtype}"}),
            data={"rows": len(x), "fitted": len(x), "imputed": 0, "random": []}
            | {name: getattr(encoder, name) for name in _OF_COLUMNS},
        )

    def model(self, model: "jbrnn.Model") -> None:
        fields = ("epochs", "gamma", "log_evidence", "alpha", "beta", "relevance", "thresholds")
        model = jax.device_get(model)  # On the device, each small sum would be compiled.
        numbers = jax.tree.map(
            lambda a: a.tolist(), {name: getattr(model, name) for name in (*fields, "variances")}
        )
        sizes, others = model.neurons or (), jbrnn.brnn.terms.OTHER_INPUTS
        facts = {
            "status": statuses(model.status),
            "neurons": sizes.get(others, sizes) if isinstance(sizes, dict) else sizes,
            "classes": model.classes,
        }
        self.add(jbrnn.summary(model), model=facts | numbers | {"features": model.columns})

    def scores(
        self, by_set: Mapping[str, Mapping[str, Any]], targets: Sequence[str], title: str = ""
    ) -> None:
        """A line for each set of rows and each target."""
        if not (by_set := {name: scores for name, scores in by_set.items() if scores}):
            return
        keys = list(next(iter(by_set.values())))
        cells = [[title, *(_TITLES[key] for key in keys)]]
        for name, scores in by_set.items():
            for j, target in enumerate(targets):
                own = (np.broadcast_to(scores[key], len(targets))[j] for key in keys)
                shown = (format(a, _FORMATS.get(k, ".4f")) for a, k in zip(own, keys, strict=True))
                cells.append([name + f" {target!r}" * (len(targets) > 1), *shown])
        self.add(aligned(cells))

    def private(self, path: object, training_data: str | None) -> None:
        """Says what a model file holds of the training data, if anything."""
        if training_data:
            self.add(privately(path, training_data))
        self.add(model_holds=training_data)

    def wrote(self, **files: object) -> None:
        paths = {what: str(path) for what, path in files.items() if path}
        self.add(
            "\n".join(f"Wrote the {what} to {path}" for what, path in paths.items()), files=paths
        )

    def text(self, as_json: bool) -> str:
        return json.dumps(_finite(self.facts)) if as_json else "\n\n".join(self.parts)


def privately(path: object, training_data: str) -> str:
    return f"{path} holds {training_data}, so only you may read it. Share it as you would those."


def statuses(status: Any) -> Any:
    """Their names, in the array's shape."""
    name = np.vectorize(lambda code: jbrnn.Status(code).name.lower(), otypes=[object])
    return name(np.array(status)).tolist()


def aligned(cells: Sequence[Sequence[str]]) -> str:
    """A table whose first column is of names."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    )


def _block(title: str, lines: Mapping[str, str]) -> str:
    return "\n".join([title, *(f"  {name:<16} {text}" for name, text in lines.items() if text)])


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, Mapping):
        return {key: _finite(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
