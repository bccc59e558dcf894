"""From a command's flags to what the pipeline takes."""

import dataclasses

import jbrnn
from jbrnn.cli import flags
from jbrnn.likelihoods import Likelihood, StudentT
from jbrnn.pipeline.recipe import LIKELIHOODS, Kernels, Recipe
from jbrnn.pipeline.roles import Breeding, Roles
from jbrnn.pipeline.training_files import Files


def files(args: flags.Fitting) -> Files:
    return Files(args.data, args.targets, args.reading.dialect)


def roles(args: flags.Fitting, folds: str | None = None) -> Roles:
    return dataclasses.replace(
        args.roles.of_inputs,
        targets=args.target or (),
        fixed=args.mixed.fixed or (),
        random=args.mixed.random or (),
        exposure=args.roles.exposure,
        noise=args.roles.noise or (),
        folds=folds,
    )


def breeding(mixed: flags.Mixed, *, ranks: bool = False) -> Breeding:
    return Breeding(mixed.pedigree, mixed.relationship, mixed.maf, mixed.call_rate, ranks)


def recipe(settings: flags.Settings) -> Recipe:
    patience = settings.patience or jbrnn.Options.patience
    return Recipe(
        kernel=_kernel(settings),
        is_default=settings.kernel is None and settings.term_names == "auto",
        neurons=settings.sizes,
        activation=settings.activation,
        prior=settings.prior and settings.prior.value,
        inducing=settings.inducing_rows,
        rank="auto" if settings.rank is None else settings.rank,
        members=settings.members,
        options=jbrnn.Options(epochs=settings.epochs, patience=patience),
        likelihood=_likelihood(settings),
        order=None if settings.order is None else settings.order.split(","),
        as_in_r=settings.preset is not None,
    )


def _kernel(settings: flags.Settings) -> Kernels | None:
    names = settings.term_names
    if not isinstance(names, list):
        return names
    return {name: getattr(jbrnn.kernels, name.title())() for name in names}


def _likelihood(settings: flags.Settings) -> Likelihood | str | None:
    name = settings.likelihood.value
    if name == "auto":
        return None
    if name == "student":
        return StudentT(settings.nu)
    return LIKELIHOODS.get(name, name)
