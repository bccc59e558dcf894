"""The shapes of plot that the experiments share."""

import contextlib
import pathlib
from collections.abc import Iterator

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.results import Row, grouped


@contextlib.contextmanager
def panels(
    path: pathlib.Path, count: int, height: float = 3, **settings: object
) -> Iterator[list[Axes]]:
    """Axes in rows of up to four, saved on leaving, under one legend."""
    rows = -(-count // 4)
    columns = -(-count // rows)
    size = max(5, 3.3 * columns), 0.6 + height * rows
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, **settings).ravel()
    for spare in grid[count:]:
        spare.remove()
    yield list(grid[:count])
    named = {}
    for axes in figure.axes:
        named |= {
            label: line for line, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
    if named:
        figure.legend(named.values(), named, loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=90)
    print(f"Drew {path}")


def curves(
    path: pathlib.Path, rows: list[Row], *, panel: str, line: str, x: str, y: str, along: str = ""
) -> None:
    """y against x on logarithmic axes, with a panel and a line for each value of those columns.

    A line has a point for each value of `along`, or else of x. Of repeats, the latest counts.
    """
    groups, names = sorted(grouped(rows, panel).items()), sorted(grouped(rows, line, "Device"))
    with panels(path, len(groups), sharex=True, sharey=True) as grid:
        for axes, (title, own) in zip(grid, groups, strict=True):
            for name, points in grouped(own, line, "Device").items():
                latest = {point[along or x]: (point[x], point[y]) for point in points}
                pairs = (latest[place] for place in sorted(latest))
                style = {"color": f"C{names.index(name)}", "label": ", ".join(name)}
                axes.loglog(*zip(*pairs, strict=True), "o-", markersize=3.5, **style)
            axes.set(title=title if isinstance(title, str) else f"{panel}: {title:,}", xlabel=x)
            axes.grid(alpha=0.3)
        for axis in grid[0].xaxis, grid[0].yaxis:
            low, high = axis.get_view_interval()
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_formatter("{x:,g}" * bool(high < 5 * low))
        grid[0].set_ylabel(y)


def bars(path: pathlib.Path, rows: list[Row], *, panel: str, bar: str, value: str) -> None:
    """A panel for each value of one column on each device. Of repeats, the latest counts."""
    groups = grouped(rows, panel, "Device")
    with panels(path, len(groups), sharey=True) as grid:
        for axes, (title, own) in zip(grid, groups.items(), strict=True):
            values = {row[bar]: row[value] for row in own if row[value] is not None}
            axes.bar_label(axes.barh(list(values), list(values.values())), fmt=" %.3g")
            axes.set(title=", ".join(title), xlabel=value, xmargin=0.25)
        grid[0].invert_yaxis()
