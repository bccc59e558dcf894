"""Sparse least squares beside GTSAM, SciPy and jaxls: bundles, pose graphs and global fits.

Every method runs until the sum of squares reaches a goal, but SciPy for at most 30 seconds and the
other peers for 60 steps. The goal is a published one, or else lies within 1e-5 of jbrnn's minimum.
Only jbrnn's times include standard errors. GTSAM is the package `gtsam`, and jaxls is at
github.com/brentyi/jaxls. Those that are missing are skipped.
"""

import argparse
import functools
import importlib.util

import jax

import jbrnn
from experiments import harness, timing
from experiments.squares import graphs, sparse_peers

CASES = {
    "curves": lambda seed: graphs.curves(seed, 2000),
    "ladybug-49": lambda _: graphs.ladybug(),
    "M3500": lambda _: graphs.m3500(),
    "curves-x10": lambda seed: graphs.curves(seed, 20_000),
    "street-x10": lambda seed: graphs.street(seed, cameras=490, points=77_760),
    "city-x10": lambda seed: graphs.city(seed, 35_000),
}
GOALS = {"ladybug-49": 26_700, "M3500": 137.915}
PEERS = {
    "scipy": sparse_peers.by_scipy,
    "gtsam": sparse_peers.by_gtsam,
    "jaxls": sparse_peers.by_jaxls,
}


class Below(jbrnn.lm.Tolerance):
    """Stops at a goal for the sum of squares too."""

    goal: float = 0.0

    def should_stop(self, state, info):
        has_converged, state = super().should_stop(state, info)
        return has_converged | (2 * info.objective <= self.goal), state


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "cases", CASES)
    harness.choose(parser, "--peers", [*PEERS, "none"], list(PEERS))


def measure(run: harness.Run) -> None:
    for name in run.some(run.flags.cases):
        case = graphs.curves(0, 20) if run.quick else CASES[name](run.flags.seed)
        function, given = case.problem()
        solve = functools.partial(jbrnn.least_squares, function, **given)
        whole, first = timing.once(solve, stopping=Below())
        _, seconds = timing.once(solve, stopping=Below())
        _record(run, name, "jbrnn, to convergence", 2 * whole.cost, whole.steps, seconds, first)
        goal = GOALS.get(name, 2 * float(whole.cost) * (1 + 1e-5))
        repeats = run.size((3, 3.0), (1, 0.0))  # At least so many calls, and so many seconds.
        ours = timing.warm(functools.partial(solve, stopping=Below(goal=goal)), *repeats)
        _record(run, name, "jbrnn", 2 * ours.result.cost, ours.result.steps, ours.seconds)
        for peer in filter(importlib.util.find_spec, (p for p in PEERS if p in run.flags.peers)):
            if peer != "scipy" and isinstance(case, graphs.Decays):
                continue
            call = PEERS[peer](case, goal)
            reached, seconds = timing.once(call)
            if seconds < 5:
                seconds = timing.warm(call, *repeats).seconds
            _record(run, name, peer, *reached, seconds)


def _record(
    run: harness.Run,
    case: str,
    method: str,
    squares: jax.Array | float,
    steps: jax.Array | int,
    seconds: float,
    first: float | None = None,
) -> None:
    row = {"Case": case, "Method": method, "Sum of squares": f"{squares:.7g}", "Steps": int(steps)}
    run.record("Sparse least squares", row | {"Seconds": seconds, "First call, s": first})
