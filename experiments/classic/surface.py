"""The twoinput surface with 10 neurons, by `fit`, by R's preset and by R where it is installed."""

import numpy as np

import jbrnn
from experiments import harness, peers, plots, scores

SIDE = 41


def measure(run: harness.Run) -> None:
    (x, y, *_), neurons = run.table("twoinput"), run.size(10, 4)
    mesh = np.meshgrid(*np.linspace(x.min(axis=0), x.max(axis=0), SIDE).T)
    new = np.vstack([np.reshape(mesh, (2, -1)).T, x])

    def record(method: str, predictions: np.ndarray, gamma: float, epochs: int) -> None:
        surface, fitted = np.split(np.asarray(predictions), [SIDE**2])
        row = {"Method": method, "Training RMSE": scores.rmse(y, fitted), "Gamma": gamma}
        run.record(
            "twoinput", row | {"Epochs": epochs, "Surface": [*mesh, surface.reshape(SIDE, -1)]}
        )

    for method, fit in run.some({"fit": jbrnn.fit, "compat.brnn": jbrnn.compat.brnn}.items()):
        model = fit(run.key(), x, y, neurons=neurons)
        record(method, jbrnn.predict(model, new), model.gamma, model.epochs)
    if peers.has_r():
        _, epochs, gamma, predictions = peers.r_brnn(x, y, new, neurons=neurons)
        record("R", predictions[0], gamma[0], int(epochs[0]))


def draw(tables, folder) -> None:
    surfaces = {row["Method"]: np.array(row["Surface"]) for row in tables["twoinput"]}
    path = folder / "twoinput.png"
    with plots.panels(path, len(surfaces), subplot_kw={"projection": "3d"}) as grid:
        for axes, (method, surface) in zip(grid, surfaces.items(), strict=True):
            axes.plot_surface(*surface, cmap="viridis")
            axes.set(title=method, xlabel="x1", ylabel="x2")
            axes.locator_params(nbins=3)
