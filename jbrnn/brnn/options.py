"""The user's options."""

from jax import Array

from jbrnn import lm
from jbrnn.core import checks
from jbrnn.core.trees import pytree, static
from jbrnn.inference.mackay import MacKay
from jbrnn.inference.plateau import Plateau


@pytree
class Options:
    """How to start, damp and stop. `epochs`, `mixed_precision` and `acceleration` are compiled in.

    Attributes:
        epochs: The most epochs to run.
        tolerance: The rise in log evidence, per row, that counts as progress. A rise of t per
            row is what lowering the error by a fraction t gives.
        patience: The fit has converged after this many epochs without progress. With validation
            rows, it also stops once their loss has not fallen for as long.
        warmup: For this many epochs alpha and beta stay as they started, so that the network
            finds the signal before the prior can close in on it.
        occam: The strength, from 0 to 1, of the term that holds the built-in network's output
            weights to the scale that the evidence favours. With 0 the steps minimise F alone.
        hold: Keeps alpha, beta and that term as they started, so that only the weights move.
            Progress is then any fall of the objective, so the fit ends at its minimum.
        mixed_precision: The primal form's epochs take J'J in float32, and on a GPU from TF32
            products. The gradient, the test of each step and the final posterior keep the fit's
            own precision. It is faster on many rows, but like float32 it can stop sooner.
        damping: A `jbrnn.lm.Damping`. The default is `Nielsen()`.
        stopping: A `jbrnn.lm.Stopping`, in place of the rule of `tolerance` and `patience`.
        acceleration: Whether a network's steps bend with its curvature, as in `least_squares`.
    """

    epochs: int = static(default=1000)
    tolerance: float | Array = 1e-3
    patience: int | Array = 20
    warmup: int | Array = 5
    occam: float | Array = 1.0
    hold: bool | Array = False
    mixed_precision: bool = static(default=False)
    damping: lm.Damping | None = None
    stopping: lm.Stopping | None = None
    acceleration: bool = static(default=False)

    def parts(self, solver: lm.Solver) -> tuple[lm.Method, MacKay]:
        """Checks the options, and returns the parts that they describe."""
        checks.within("tolerance", self.tolerance, 0)
        checks.within("patience", self.patience, 1)
        checks.within("warmup", self.warmup, 0)
        checks.within("occam", self.occam, 0, 1)
        checks.within("hold", self.hold, 0, 1)
        checks.switch("mixed_precision", self.mixed_precision)
        checks.switch("acceleration", self.acceleration)
        plateau = Plateau(self.tolerance, self.patience, self.warmup, self.hold)
        method = lm.Method(solver, stopping=plateau)
        if self.damping is not None:
            method = method._replace(damping=self.damping)
        if self.stopping is not None:
            method = method._replace(stopping=self.stopping)
        method.check_parts()
        if self.acceleration:
            method = method._replace(acceleration=lm.Geodesic())
        if self.mixed_precision:
            method = method._replace(solver=solver.replace(mixed_precision=True))
        return method, MacKay(self.warmup, self.occam, self.hold, self.patience)
