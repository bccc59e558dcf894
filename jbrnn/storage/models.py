"""The writer and the reader of a `Model`, key by key. docs/format.md says what each key holds.

A file's layout is its own, and does not follow the classes that a model is made of.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jbrnn.latent.local_posterior import LocalPosterior
from jbrnn.posterior import members
from jbrnn.posterior.model import Model, SecondMember
from jbrnn.storage import latent_terms
from jbrnn.storage.kinds import Record, present

# A release that cannot use a part of a model refuses its kind, and does not read the rest.
KINDS = ("Model", "KernelModel", "ModelWithRidge")


def record_of(model: Model) -> Record:
    """Returns a model's record."""
    entries = {
        "params": model.params,
        "alpha": model.alpha,
        "beta": model.beta,
        "gamma": model.gamma,
        "log_evidence": model.log_evidence,
        "epochs": model.epochs,
        "status": model.status,
        "history": model.history,
        "rmse": model.rmse,
        "x_scaling": model.x_scaling,
        "y_scaling": model.y_scaling,
        "relevance": model.relevance,
        "thresholds": model.thresholds,
        "pull": model.occam,
        "shift": model.shift,
        "count": model.count,
        "covariance": model.covariance,
        "dtype": model.dtype,
        "network": model.mean_function,
        "likelihood": model.likelihood,
        "prior": model.partition,
        "members": model.members,
        "layout": model.layout,
    }
    if model.standardize is not True:
        entries |= present(standardize=model.standardize)
    entries |= present(
        range=model.input_range,
        pattern=model.residual_correlation,
        beaten=model.beaten_network,
        capacity=model.capacity,
        room=model.room,
        second=_second_to_save(model),
    )
    if model.latent is not None:
        process = latent_terms.record_of(model, model.latent)
        return Record("KernelModel", entries | {"process": process})
    if model.ridge is None:
        return Record("Model", entries)
    if np.any(members.choices_of_ridge(model)):
        return Record("ModelWithRidge", entries | {"ridge": model.ridge})
    # A ridge regression that has won in no member is all zeros, so only its shapes are kept.
    shapes = jax.tree.map(lambda zeros: jax.ShapeDtypeStruct(zeros.shape, zeros.dtype), model.ridge)
    return Record("Model", entries | {"ridge": shapes})


def model_of(record: Record) -> Model:
    """Undoes `record_of`."""
    entries = record.entries
    ridge = entries.get("ridge")
    if record.kind == "ModelWithRidge" and ridge is None:
        raise ValueError("it lacks its ridge regression")
    model = Model(
        params=entries["params"],
        alpha=entries["alpha"],
        beta=entries["beta"],
        gamma=entries["gamma"],
        log_evidence=entries["log_evidence"],
        epochs=entries["epochs"],
        status=entries["status"],
        history=entries["history"],
        rmse=entries["rmse"],
        x_scaling=entries["x_scaling"],
        y_scaling=entries["y_scaling"],
        relevance=entries["relevance"],
        thresholds=entries["thresholds"],
        ridge=ridge,
        occam=entries["pull"],
        shift=entries["shift"],
        count=entries["count"],
        covariance=entries["covariance"],
        input_range=entries.get("range"),
        residual_correlation=entries.get("pattern"),
        dtype=entries["dtype"],
        mean_function=entries["network"],
        likelihood=entries["likelihood"],
        partition=entries["prior"],
        standardize=entries.get("standardize", True),
        members=entries["members"],
        layout=entries["layout"],
        beaten_network=entries.get("beaten"),
        capacity=entries.get("capacity"),
        room=entries.get("room"),
    )
    if record.kind == "KernelModel" or "process" in entries:
        model = latent_terms.with_latent_term(model, entries["process"])
    if "second" in entries:
        model = dataclasses.replace(model, second=_loaded_second(entries["second"], model))
    return model


def _second_to_save(model: Model) -> SecondMember | None:
    """Returns any second member, without training rows that the first one already holds."""
    second = model.second
    if second is None or not isinstance(second.model.latent, LocalPosterior):
        return second
    return _with_training_rows(second, None)


def _loaded_second(second: SecondMember, first: Model) -> SecondMember:
    """Undoes `_second_to_save`."""
    if not isinstance(first.latent, LocalPosterior):
        return second
    return _with_training_rows(second, first.latent.training_x)


def _with_training_rows(second: SecondMember, x: Any) -> SecondMember:
    assert isinstance(second.model.latent, LocalPosterior)
    latent = dataclasses.replace(second.model.latent, training_x=x)
    return dataclasses.replace(second, model=dataclasses.replace(second.model, latent=latent))
