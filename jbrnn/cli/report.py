"""What a command found, as text or as JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

import jbrnn
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.messages import aligned, described, listed
from jbrnn.tables.table import Table

if TYPE_CHECKING:
    from jbrnn.pipeline.design import Design
    from jbrnn.pipeline.herds import Herd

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
    *("inputs", "categories", "identifiers", "targets", "dates", "cycles", "booleans", "units"),
    *("indicators", "ignored", "fixed", "exposure", "noise"),
)
_FORMATS = {"rows": ",", "accuracy": ".1%", "coverage": ".1%", "rmse": ".5g"}


class Report:
    """A command's result. Each part is added both as text and as facts for the JSON."""

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}
        self.parts: list[str] = []

    def add(self, text: str = "", **facts: Any) -> None:
        self.facts |= facts
        self.parts += filter(None, [text])

    def training(self, design: "Design") -> None:
        """Adds `data` for the rows of a fit."""
        records = design.data.records
        matched = records.how if records else ""
        self.data(design.data.table, design.encoder, design.rows, matched, design.data.herd)

    def data(
        self,
        table: Table,
        encoder: Encoder,
        rows: np.ndarray,
        matched: str = "",
        herd: "Herd | None" = None,
    ) -> None:
        """Adds how the table was understood. `rows` are those that are fitted."""
        facts = {**herd.facts} if herd else {}
        markers = list(herd.source.inputs) if herd and herd.reference else []
        filled = int(encoder.gaps(table, rows).sum()) + facts.get("missing_calls", 0)
        inputs = [name for name in encoder.inputs if name not in encoder.effects]
        if encoder.levels and inputs:
            self.add(
                f"Inputs beside the random effects: {listed(inputs, 30)}. The variances are what "
                "these leave unexplained. To leave one out, pass --drop."
            )
        lines = {"encoding": table.code_page or "", "rows": f"{len(table):,}"}
        if len(rows) < len(table):
            lines["rows"] += f", {len(rows):,} of them fitted"
        if encoder.animals:
            lines["animals"] = f"{facts['animals']:,}, {facts['recorded']:,} of them with records"
        if markers:
            lines["markers"] = f"{len(markers):,}, of {facts['genotyped']:,} animals"
        if "founders" in facts:
            founders = f"{facts['founders']:,} of them founders"
            lines["pedigree"] = f"{facts['in_pedigree']:,} animals, {founders}"
        lines["inputs"] = listed(inputs, 6) if table.named else f"{len(inputs):,}"
        lines |= _columns(encoder, matched, filled)
        facts |= {"rows": len(table), "fitted": len(rows), "imputed": filled}
        facts |= {name: getattr(encoder, name) for name in _OF_COLUMNS}
        facts |= {"inputs": [*markers, *encoder.inputs], "random": list(encoder.levels)}
        facts["fixed"] = [*encoder.fixed, *encoder.absorbed]
        facts["categories"] = {**encoder.categories, **encoder.coded, **encoder.absorbed}
        if table.code_page:
            facts["encoding"] = table.code_page
        title = table.path if table.named else f"{table.path}, without a header"
        self.add(described(title, lines), data=facts)

    def matrix(self, path: str, x: np.ndarray, encoder: Encoder) -> None:
        """Adds `data` for an array that was taken as it is."""
        self.add(
            described(path, {"rows": f"{len(x):,}", "inputs": f"{x.shape[1]:,}, in {x.dtype}"}),
            data={"rows": len(x), "fitted": len(x), "imputed": 0, "random": []}
            | {name: getattr(encoder, name) for name in _OF_COLUMNS},
        )

    def model(self, model: "jbrnn.Model") -> None:
        from jbrnn.brnn.model_parts import OTHER_INPUTS

        fields = ("epochs", "gamma", "log_evidence", "alpha", "beta", "relevance", "thresholds")
        model = jax.device_get(model)  # On the device, each small sum would be compiled.
        numbers = jax.tree.map(
            lambda a: a.tolist(), {name: getattr(model, name) for name in (*fields, "variances")}
        )
        sizes = model.neurons or ()
        facts = {
            "status": statuses(model.status),
            "neurons": sizes.get(OTHER_INPUTS, sizes) if isinstance(sizes, dict) else sizes,
            "classes": model.classes,
        }
        self.add(jbrnn.summary(model), model=facts | numbers | {"features": model.columns})

    def scores(
        self, by_set: Mapping[str, Mapping[str, Any]], targets: Sequence[str], title: str = ""
    ) -> None:
        """Adds a table to the text, with a line for each set of rows and each target."""
        by_set = {name: scores for name, scores in by_set.items() if scores}
        if not by_set:
            return
        keys = list(next(iter(by_set.values())))
        cells = [[title, *(_TITLES[key] for key in keys)]]
        for name, scores in by_set.items():
            for j, target in enumerate(targets):
                values = {key: np.broadcast_to(scores[key], len(targets))[j] for key in keys}
                shown = [format(values[key], _FORMATS.get(key, ".4f")) for key in keys]
                cells.append([name + f" {target!r}" * (len(targets) > 1), *shown])
        self.add(aligned(cells))

    def sets(self, by_set: Mapping[str, Mapping[str, Any]], targets: Sequence[str]) -> None:
        """Adds the `scores` of the training or test rows, which the JSON has by those names."""
        self.scores(by_set, targets)
        self.facts |= by_set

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
        if as_json:
            return json.dumps(_finite(self.facts))
        return "\n\n".join(self.parts)


def privately(path: object, training_data: str) -> str:
    return f"{path} holds {training_data}, so only you may read it. Share it as you would those."


def statuses(status: Any) -> Any:
    """Returns the names of these statuses, in lists of the array's shape."""
    name = np.vectorize(lambda code: jbrnn.Status(code).name.lower(), otypes=[object])
    return name(np.array(status)).tolist()


def _columns(encoder: Encoder, matched: str, filled: int) -> dict[str, str]:
    """Returns a line for each thing that the encoder does. Those that do not apply are empty."""
    levels = (f"{name!r} with {len(known):,} levels" for name, known in encoder.levels.items())
    cycles = (f"{', '.join(each)} of {name!r}" for name, each in encoder.cycles.items())
    units = [f"{name!r} in {unit}" for name, unit in encoder.units.items()]
    return {
        "fixed": listed([*encoder.fixed, *encoder.absorbed]),
        "random": ", ".join(levels),
        "categories in": listed([*encoder.categories, *encoder.coded], 6),
        "dates, as days": listed(encoder.dates),
        "their cycles": "; ".join(cycles),
        "true as 1 in": listed(encoder.booleans),
        "units dropped": ", ".join(units[:8]),
        "identifiers": listed(encoder.identifiers),
        "target": listed(encoder.targets),
        "matched by": matched,
        "weights": listed(filter(None, [encoder.weights])),
        "exposure": listed(filter(None, [encoder.exposure])),
        "known variances": listed(encoder.noise),
        "gaps": f"{filled:,} filled with means" if filled else "",
        "gaps marked in": listed(encoder.indicators, 6),
        "empty": listed(encoder.ignored),
    }


def _finite(value: Any) -> Any:
    """Returns the facts with None for NaN and infinity, which JSON lacks."""
    if isinstance(value, Mapping):
        return {key: _finite(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(part) for part in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
