"""Brings what earlier releases saved up to the form that this one reads."""

from typing import Any


def estimator_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the state of a pickled estimator, with an encoder's record if it is fitted.

    The first estimators took only numbers, and kept nothing but their columns' means.
    """
    if "_encoder" in state or "means_" not in state:
        return state
    numbered = [f"x{j}" for j in range(len(state["means_"]))]
    names = list(state.get("feature_names_in_", numbered))
    record = {
        "header": names,
        "named": True,
        "inputs": names,
        "impute": state["impute"],
        "means": state["means_"].tolist(),
    }
    return state | {"_encoder": record}


def encoder_record(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a model file's record of its encoder, with the training file's code page.

    A record without that entry is from a release that read all but Unicode as Windows-1252. Its
    categories are spelt accordingly.
    """
    return {"code_page": "cp1252"} | record
