"""Whole fits with kernel terms: one Matern kernel beside GPyTorch.

GPyTorch, where it is installed, takes 50 of Adam's steps on the same kernel, by Cholesky factors.
"""

import argparse
import functools
import importlib.util
import time

import jax
import numpy as np

import jbrnn
from experiments import harness, timing
from jbrnn import kernels

_SETTINGS = {"kernel": kernels.Matern52(ard=True), "inducing": False}
CASES = {"kernel-1000": 1000, "kernel-7000": 7000}


def gpytorch_fit(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, float]:
    """Its predictions, and the seconds that its steps took."""
    import gpytorch
    import torch

    class Process(gpytorch.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(own_x, own_y, gpytorch.likelihoods.GaussianLikelihood())
            self.constant = gpytorch.means.ConstantMean()
            matern = gpytorch.kernels.MaternKernel(2.5, ard_num_dims=x.shape[1])
            self.kernel = gpytorch.kernels.ScaleKernel(matern)

        def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
            return gpytorch.distributions.MultivariateNormal(self.constant(x), self.kernel(x))

    place = "cpu" if jax.default_backend() == "cpu" else "cuda"
    scaled = (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std(), (new - x.mean(0)) / x.std(0)
    own_x, own_y, own_new = (torch.tensor(a, device=place) for a in scaled)
    model = Process().to(place, torch.float64)
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    adam, began = torch.optim.Adam(model.parameters(), lr=0.1), time.perf_counter()
    with gpytorch.settings.max_cholesky_size(len(x) + 1):
        for _ in range(50):
            adam.zero_grad()
            (loss := -evidence(model(own_x), own_y)).backward()
            adam.step()
        loss.item()  # Waits for the device.
        seconds = time.perf_counter() - began
        with torch.no_grad():
            return y.mean() + y.std() * model.eval()(own_new).mean.cpu().numpy(), seconds


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "--cases", CASES)


def measure(run: harness.Run) -> None:
    for case in run.some(run.flags.cases):
        table = run.table("kin8nm")
        order = np.random.default_rng(0).permutation(len(table.y))
        train, test = order[: run.size(CASES[case], 40)], order[-run.size(1000, 20) :]
        x, y = jax.device_put((table.x[train], table.y[train]))
        timed = timing.warm(functools.partial(jbrnn.fit, run.key(), x, y, **_SETTINGS), 1, 1)

        def rmse(predicted: np.ndarray, truth: np.ndarray = table.y[test]) -> float:
            return np.sqrt(np.mean((np.asarray(predicted) - truth) ** 2))

        row = {"Case": case, "Seconds": timed.seconds, "Compiling": timed.compiling}
        row |= {
            "Epochs": timed.result.epochs,
            "RMSE": rmse(jbrnn.predict(timed.result, table.x[test])),
        }
        if peak := (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
            row["Most memory so far, GB"] = peak / 1e9
        if importlib.util.find_spec("gpytorch") and not run.quick:
            given = table.x[train], table.y[train], table.x[test]
            predicted, seconds = [gpytorch_fit(*given) for _ in range(2)][-1]
            row |= {"GPyTorch's seconds": seconds, "Its RMSE": rmse(predicted)}
            row["Times faster"] = seconds / timed.seconds
        run.record("Kernel terms", row)


if __name__ == "__main__":
    harness.main("kernels")
