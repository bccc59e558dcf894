"""The time of whole jobs in float64: cross-validation, ensembles and derivatives."""

import jax

import jbrnn
from experiments import harness, timing


def measure(run: harness.Run) -> None:
    key, wheat, (x, y, *_) = run.key(), run.table("wheat"), run.table("concrete")
    neurons = run.size(16, 4)

    def prediction(y: jax.Array) -> jax.Array:
        learned = jbrnn.fit(key, x, jax.lax.stop_gradient(y), neurons=neurons)
        held = jbrnn.fit(key, x, y, start=learned, options=jbrnn.Options(hold=True))
        return jbrnn.predict(held, x[:1])[0]

    gradient = jax.jit(jax.grad(prediction))
    jobs = {
        "wheat: ten folds": lambda: jbrnn.cross_validate(key, *wheat[:2], folds=wheat.folds()),
        "concrete, 16 neurons: one fit": lambda: jbrnn.fit(key, x, y, neurons=neurons),
        "the same: 8 members": lambda: jbrnn.fit(key, x, y, neurons=neurons, members=8),
        "the same: one fit, a held fit from it and its gradient": lambda: gradient(y),
    }
    for name, job in run.some(jobs.items(), 2):
        result, compiling, _, seconds = timing.warm(job)
        epochs = getattr(result, "epochs", None)
        busy = None if epochs is None else epochs.mean() / epochs.max()
        row = {"Job": name, "Warm, s": seconds, "Compile, s": compiling}
        run.record("Whole jobs", row | {"Mean epochs / most": busy})


if __name__ == "__main__":
    harness.main("jobs")
