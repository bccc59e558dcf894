"""What a command found, as text or as JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

import jbrnn
from jbrnn.cli.columns import Encoding
from jbrnn.cli.tables import Table
from jbrnn.cli.tables.table import listed

_TITLES = {
    "rows": "rows",
    "rmse": "RMSE",
    "correlation": "correlation",
    "accuracy": "accuracy",
    "log_loss": "log loss",
    "coverage": "in interval",
}
_FORMATS = {"rows": ",", "accuracy": ".1%", "coverage": ".1%", "rmse": ".5g"}


class Report:
    """Each part is added both ways."""

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}
        self.parts: list[str] = []

    def add(self, text: str = "", **facts: Any) -> None:
        self.facts |= facts
        self.parts += filter(None, [text])

    def data(self, table: Table, encoding: Encoding, raw: np.ndarray, matched: str = "") -> None:
        """How the table was understood. `raw` is the rows that are fitted."""
        filled = encoding.gaps_in(raw)
        lines = {
            "rows": f"{len(table):,}" + f", {len(raw):,} of them fitted" * (len(raw) < len(table)),
            "inputs": listed(encoding.inputs, 6) if table.named else f"{len(encoding.inputs):,}",
            "categories in": listed(encoding.categories, 6),
            "identifiers": listed(encoding.identifiers),
            "target": listed(encoding.targets),
            "matched by": matched,
            "weights": listed(filter(None, [encoding.weights])),
            "gaps": f"{filled:,} filled with means" * (filled > 0),
        }
        self.add(
            _block(table.path + ", without a header" * (not table.named), lines),
            data={"rows": len(table), "fitted": len(raw), "imputed": filled}
            | {n: getattr(encoding, n) for n in ("inputs", "categories", "identifiers", "targets")},
        )

    def model(self, model: jbrnn.Model) -> None:
        fields = ("epochs", "gamma", "log_evidence", "alpha", "beta", "relevance", "thresholds")
        numbers = jax.tree.map(
            lambda a: a.tolist(), {name: getattr(model, name) for name in fields}
        )
        facts = {
            "status": statuses(model.status),
            "neurons": model.neurons,
            "classes": model.classes,
        }
        self.add(jbrnn.summary(model), model=facts | numbers | {"features": model.columns})

    def scores(self, by_set: Mapping[str, Mapping[str, Any]], targets: Sequence[str]) -> None:
        """A line for each set of rows and each target."""
        if not (by_set := {name: scores for name, scores in by_set.items() if scores}):
            return
        keys = list(next(iter(by_set.values())))
        cells = [["", *(_TITLES[key] for key in keys)]]
        for name, scores in by_set.items():
            for j, target in enumerate(targets):
                own = (np.broadcast_to(scores[key], len(targets))[j] for key in keys)
                shown = (format(a, _FORMATS.get(k, ".4f")) for a, k in zip(own, keys, strict=True))
                cells.append([name + f" {target!r}" * (len(targets) > 1), *shown])
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = (
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in cells
        )
        self.add("\n".join(lines))

    def wrote(self, **files: object) -> None:
        paths = {what: str(path) for what, path in files.items() if path}
        self.add(
            "\n".join(f"Wrote the {what} to {path}" for what, path in paths.items()), files=paths
        )

    def text(self, as_json: bool) -> str:
        return json.dumps(_finite(self.facts)) if as_json else "\n\n".join(self.parts)


def statuses(status: Any) -> Any:
    """Their names, in the array's shape."""
    name = np.vectorize(lambda code: jbrnn.Status(code).name.lower(), otypes=[object])
    return name(np.array(status)).tolist()


def _block(title: str, lines: Mapping[str, str]) -> str:
    return "\n".join([title, *(f"  {name:<16} {text}" for name, text in lines.items() if text)])


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, Mapping):
        return {key: _finite(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
