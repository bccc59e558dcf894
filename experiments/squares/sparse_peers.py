"""The sparse problems as SciPy, GTSAM and jaxls take them.

Each function sets a problem up, and returns a call that solves it until the sum of squares is at
most a goal. So that no peer is timed on work that it could do once, only that call is timed.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse
from jax.flatten_util import ravel_pytree

from experiments.squares.graphs import Bundle, Decays, Graph

Case = Bundle | Graph | Decays

MOST_STEPS = 60
MOST_SECONDS = 30


class Reached(NamedTuple):
    squares: float
    steps: int


class _Rows(NamedTuple):
    """A case's one function with rows. A graph goes without its anchor, which adds no cost."""

    function: Callable
    params: dict[str, np.ndarray]
    rows: Any
    positions: dict[str, np.ndarray]

    @classmethod
    def of(cls, case: Case) -> "_Rows":
        function, given = case.problem()
        if isinstance(case, Graph):
            parts = given["params"], given["rows"]["edges"], given["index"]["edges"]
            return cls(function["edges"], *parts)
        args = given.get("args", ())
        parts = given["params"], given["rows"], given["index"]
        return cls(lambda p, row: function(p, row, *args), *parts)


def by_scipy(case: Case, goal: float) -> Callable[[], Reached]:
    """Its trust-region method gets the exact sparse Jacobian, which JAX compiles for the CPU."""
    function, params, rows, index = _Rows.of(case)
    with jax.default_device(jax.devices("cpu")[0]):
        start, unravel = ravel_pytree(params)
        numbers = jax.tree.map(lambda a: np.asarray(a, int), unravel(np.arange(len(start)) * 1.0))
    n = len(next(iter(index.values())))
    of_rows = {
        name: array[index[name]] if name in index else np.tile(array, (n, 1))
        for name, array in numbers.items()
    }
    columns = np.hstack([array.reshape(n, -1) for array in of_rows.values()])
    _, unravel_row = ravel_pytree({name: array[0] * 1.0 for name, array in of_rows.items()})
    start = np.asarray(start)
    rows = jax.device_put(rows, jax.devices("cpu")[0])

    def of_row(values: jax.Array, row: Any) -> jax.Array:
        return function(unravel_row(values), row)

    values_at = jax.jit(jax.vmap(of_row))
    derivatives_at = jax.jit(jax.vmap(jax.jacfwd(of_row)))

    def jacobian(x: np.ndarray) -> scipy.sparse.csr_array:
        entries = np.array(derivatives_at(x[columns], rows))
        _, q, width = entries.shape
        places = np.repeat(columns, q, axis=0).ravel(), width * np.arange(n * q + 1)
        return scipy.sparse.csr_array((entries.ravel(), *places), shape=(n * q, len(x)))

    def residuals(x: np.ndarray) -> np.ndarray:
        return np.array(values_at(x[columns], rows)).ravel()

    def solve() -> Reached:
        began = time.perf_counter()

        def stop(intermediate_result: Any) -> None:
            if 2 * intermediate_result.cost <= goal or time.perf_counter() > began + MOST_SECONDS:
                raise StopIteration

        result = scipy.optimize.least_squares(
            residuals, start, jacobian, x_scale="jac", callback=stop
        )
        return Reached(2 * result.cost, result.njev - 1)

    residuals(start), jacobian(start)
    return solve


def by_gtsam(case: Bundle | Graph, goal: float) -> Callable[[], Reached]:
    """A bundle takes the settings that GTSAM has from Ceres, since it stalls with its own."""
    import gtsam

    factors = gtsam.NonlinearFactorGraph()
    values = gtsam.Values()
    if isinstance(case, Graph):
        settings = gtsam.LevenbergMarquardtParams()
        for key, pose in enumerate(case.poses):
            values.insert(key, gtsam.Pose2(*pose))
        for pair, measured, whitening in zip(*case[1:], strict=True):
            noise = gtsam.noiseModel.Gaussian.Information(whitening.T @ whitening)
            factors.add(gtsam.BetweenFactorPose2(*pair, gtsam.Pose2(*measured), noise))
        factors.add(gtsam.PriorFactorPose2(0, gtsam.Pose2(), gtsam.noiseModel.Unit.Create(3)))
    else:
        settings = gtsam.LevenbergMarquardtParams.CeresDefaults()
        flip = np.diag([1.0, -1, -1])  # GTSAM's cameras look along +z, with y downwards.
        for key, camera in enumerate(case.cameras):
            rotation = gtsam.Rot3(flip @ gtsam.Rot3.Rodrigues(camera[:3]).matrix())
            pose = gtsam.Pose3(rotation, flip @ camera[3:6]).inverse()
            lens = gtsam.Cal3Bundler(*camera[6:], 0, 0)
            values.insert(key, gtsam.PinholeCameraCal3Bundler(pose, lens))
        first_point = len(case.cameras)
        for key, point in enumerate(case.points, first_point):
            values.insertPoint3(key, point)
        noise = gtsam.noiseModel.Unit.Create(2)
        for pixel, camera, point in zip(*case[2:], strict=True):
            keys = camera, first_point + point
            factors.add(gtsam.GeneralSFMFactorCal3Bundler(pixel * [1, -1], noise, *keys))

    def solve() -> Reached:
        began = time.perf_counter()
        optimizer = gtsam.LevenbergMarquardtOptimizer(factors, values, settings)
        for _ in range(MOST_STEPS):
            optimizer.iterate()
            if 2 * optimizer.error() <= goal or time.perf_counter() > began + MOST_SECONDS:
                break
        return Reached(2 * optimizer.error(), optimizer.iterations())

    return solve


def by_jaxls(case: Bundle | Graph, goal: float) -> Callable[[], Reached]:
    """A first run finds how many steps it needs. A bundle takes the settings of its benchmark."""
    import jaxls

    function, params, rows, index = _Rows.of(case)
    kinds = {}
    for name, array in params.items():

        class Block(jaxls.Var, default_factory=lambda size=array.shape[1]: jnp.zeros(size)):
            pass

        kinds[name] = Block

    @jaxls.Cost.factory
    def cost(values: Any, blocks: dict[str, list[Any]], row: Any) -> jax.Array:
        entries = {name: jnp.stack([values[v] for v in each]) for name, each in blocks.items()}
        return function(jax.tree.map(jnp.squeeze, entries), row)

    blocks = {
        name: [kinds[name](jnp.asarray(column)) for column in at.reshape(len(at), -1).T]
        for name, at in index.items()
    }
    variables = {name: kind(jnp.arange(len(params[name]))) for name, kind in kinds.items()}
    start = jaxls.VarValues.make([v.with_value(params[name]) for name, v in variables.items()])
    costs = [cost(blocks, jax.device_put(rows))]
    problem = jaxls.LeastSquaresProblem(costs, list(variables.values())).analyze()
    settings: dict[str, Any] = {"verbose": False, "return_summary": True}
    if isinstance(case, Bundle):
        settings["linear_solver"] = "dense_cholesky"
        settings["trust_region"] = jaxls.TrustRegionConfig(lambda_initial=1e2)

    def run(steps: int) -> tuple[Any, Any]:
        ending = jaxls.TerminationConfig(max_iterations=steps, early_termination=False)
        return jax.block_until_ready(problem.solve(start, termination=ending, **settings))

    history = np.asarray(run(MOST_STEPS)[1].cost_history)
    steps = int(np.argmax(np.r_[history[1:] <= goal, True])) + 1
    squares = float(np.sum(problem.compute_residual_vector(run(steps)[0]) ** 2))

    def solve() -> Reached:
        run(steps)
        return Reached(squares, steps)

    return solve
