"""From the flags for a model to a fit."""

import functools
import re
import sys
from typing import Any

import jax
import numpy as np

import jbrnn
from jbrnn.cli.flags import KERNELS, Mixed, Roles, Settings
from jbrnn.cli.training import Training
from jbrnn.core import device
from jbrnn.core.checks import Named
from jbrnn.core.progress import Progress
from jbrnn.genetics import herds
from jbrnn.kernels import Factor, Kernel
from jbrnn.kernels.automatic import LINEAR, SMOOTH, STEPS
from jbrnn.kernels.terms import RESERVED
from jbrnn.likelihoods import Likelihood
from jbrnn.tables import grouping, learning
from jbrnn.tables.encoder import Encoder

_TAKEN = {*herds.TERMS, *KERNELS, *RESERVED, LINEAR, SMOOTH, STEPS}  # As the names of terms.


def fit(
    data: Training,
    encoder: Encoder,
    x: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    settings: Settings,
    seed: int,
    progress: Progress,
    start: jbrnn.Model | None = None,
    devices: int = 1,
    hidden: np.ndarray | bool = False,
) -> jbrnn.Model:
    """Fits x, which holds these rows' features. Devices share any members, or else the rows.

    `hidden` marks cells of the targets to leave out.
    """
    key, named, y = jax.random.key(seed), Named(x, encoder.features), data.y[rows]
    outcome: Named | np.ndarray = (
        y[:, 0] if y.shape[1] == 1 else Named(y, tuple(data.targets.names))
    )
    if data.targets.classes:
        labels = np.array(start.classes) if start else data.targets.labels
        outcome = labels[y[:, 0].astype(int)]
    if settings.preset:
        return _as_in_r(key, named, outcome, data.likelihood, settings, progress)
    if (likelihood := data.likelihood) and encoder.exposure:
        likelihood = likelihood.replace(exposure=encoder.positions[encoder.exposure][0])
    patience = settings.patience or jbrnn.Options.patience
    members = settings.members if start is None else np.size(start.status)
    over = "members" if members >= devices else "rows"
    shared = functools.partial(jbrnn.distributed.fit, devices=devices, over=over)
    network = {} if start else _architecture(data, encoder, settings, len(rows))
    network["inducing"] = (
        False if encoder.animals and not settings.inducing else _inducing(settings.inducing)
    )
    if start and encoder.animals:
        start = herds.with_kernels(start, _random_effects(data, encoder))
    if (empty := np.isnan(y) | hidden).any():
        network["observed"] = ~empty
    return (shared if devices > 1 else jbrnn.fit)(
        key,
        named,
        outcome,
        activation=settings.activation,
        likelihood=likelihood,
        noise=None if data.noise is None else data.noise[rows],
        prior=settings.prior and settings.prior.value,
        weights=weights,
        members=settings.members,
        start=start,
        options=jbrnn.Options(epochs=settings.epochs, patience=patience),
        progress=progress,
        **network,
    )


def check(settings: Settings, roles: Roles, mixed: Mixed, *, resumed: bool = False) -> None:
    """Refuses flags that contradict each other, before any file is read."""
    _sizes(settings.neurons), _inducing(settings.inducing)
    if (kernel := settings.terms) is None and settings.inducing and not mixed.has_effects:
        raise ValueError("--inducing goes with a kernel. Pass --kernel too.")
    if (
        isinstance(kernel, dict)
        and not settings.neurons
        and (settings.activation or settings.prior)
    ):
        raise ValueError("--activation and --prior are a network's. Pass --neurons too.")
    if settings.nu != Settings.nu and settings.likelihood != "student":
        raise ValueError("--nu goes with --likelihood student.")
    if (
        roles.exposure
        and not resumed
        and settings.likelihood not in ("poisson", "negative-binomial")
    ):
        raise ValueError("--exposure goes with --likelihood poisson or negative-binomial.")
    if roles.noise and (settings.likelihood not in ("auto", "gaussian") or settings.order):
        raise ValueError("--noise holds the variances of normal noise. Leave out --likelihood.")
    if resumed:
        given = settings.changed({"epochs", "patience", "prior", "inducing"})
        given += [flag for flag in mixed.changed() if flag in ("--fixed", "--random")]
        if given := given + [
            f"--{n}" for n in ("drop", "categorical", "exposure") if getattr(roles, n)
        ]:
            raise ValueError(f"--resume keeps the model as it was set up. Leave out {given[0]}.")
    if settings.preset:
        given = settings.changed({"preset", "neurons", "epochs", "likelihood", "order"})
        given = [name for name in given if name != "--kernel" or kernel]
        given += [flag for flag in mixed.changed() if flag not in ("--maf", "--call-rate")]
        if given := given + [f"--{n}" for n in ("weights", "noise") if getattr(roles, n)]:
            raise ValueError(f"R's brnn has nothing like {given[0]}. Leave out that or --preset.")


def device_count(wanted: str | None) -> int:
    """Checks --devices."""
    if wanted is None:
        return 1
    present = jax.local_device_count()
    if wanted == "all":
        return present
    if not wanted.isdecimal() or not 1 <= int(wanted) <= present:
        cpu = " On a CPU, JAX_NUM_CPU_DEVICES sets that." * device.on_cpu()
        raise ValueError(
            f"--devices must be all, or from 1 to the {present} that JAX sees, not {wanted!r}.{cpu}"
        )
    return int(wanted)


def wanted_bar(progress: bool | None) -> bool:
    return sys.stderr.isatty() if progress is None else progress


def _as_in_r(
    key: jax.Array,
    x: Named,
    y: Named | np.ndarray,
    likelihood: Likelihood | None,
    settings: Settings,
    progress: Progress,
) -> jbrnn.Model:
    sizes = _sizes(settings.neurons or "2")
    ordered = isinstance(likelihood, jbrnn.likelihoods.Ordinal)
    plain = likelihood == jbrnn.likelihoods.Gaussian() and not isinstance(y, Named)
    if sizes is None or len(sizes) != 1 or not (plain or ordered):
        raise ValueError("--preset r fits one hidden layer to one number, or to ordered classes.")
    shared: dict = {"neurons": sizes[0], "epochs": settings.epochs, "progress": progress}
    if isinstance(likelihood, jbrnn.likelihoods.Ordinal):
        return jbrnn.compat.brnn_ordinal(key, x, y, likelihood=likelihood, **shared)
    return jbrnn.compat.brnn(key, x, y, **shared)


def _architecture(
    data: Training, encoder: Encoder, settings: Settings, rows: int
) -> dict[str, Any]:
    """The arguments that say what the model is made of."""
    kernel, sizes, terms = settings.terms, _sizes(settings.neurons), _random_effects(data, encoder)
    found: dict[str, Any] = {"neurons": sizes, "fixed": learning.fixed_features(encoder)}
    if not encoder.free:
        if sizes is not None:
            raise ValueError("No input is left for --neurons, beside the fixed and random effects.")
        return found | {"kernel": terms or None}
    if kernel == "auto" and not terms:
        return found | grouping.automatic_model(encoder)
    if kernel == "auto":
        found["standardize"], kernel = "robust", grouping.automatic_terms(encoder, rows)
    elif kernel is None and (sizes is not None or not terms):
        found |= grouping.automatic(encoder, sizes, rows)
    return found | {"kernel": {**(kernel or {}), **terms} or None}  # type: ignore[dict-item]


def _random_effects(data: Training, encoder: Encoder) -> dict[str, Kernel]:
    matrices = data.herd.matrices if data.herd else {}
    found = herds.given(matrices, len(encoder.sources) - 1)
    for name in encoder.levels:
        own = f"random {name}" if name in _TAKEN else name
        found[own] = Factor(column=encoder.positions[name][-1])
    return found


def _inducing(given: str | None) -> int | bool | str:
    if given in (None, "all"):
        return "auto" if given is None else False
    if not re.fullmatch(r"[1-9]\d*", given or ""):
        raise ValueError(f"--inducing must be a number of rows, or all, not {given!r}.")
    return int(given or "")


def _sizes(neurons: str | None) -> tuple[int, ...] | None:
    if neurons is None or neurons == "0":
        return () if neurons else None
    if not re.fullmatch(r"[1-9]\d*( ?, ?[1-9]\d*)*", neurons):
        raise ValueError(f"--neurons must be like 4, or 8,8, or 0 for none, not {neurons!r}.")
    return tuple(map(int, neurons.split(",")))
