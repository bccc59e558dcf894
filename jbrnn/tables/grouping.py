"""Which features go to which network."""

from collections.abc import Mapping
from typing import Any

from jbrnn.brnn.terms import OTHER_INPUTS
from jbrnn.kernels import Kernel, Sum
from jbrnn.kernels.automatic import Automatic
from jbrnn.networks.building import Groups, columns_by_group
from jbrnn.networks.starts import default_neurons
from jbrnn.tables.encoder import Encoder

MOST_IN_A_NETWORK = 30  # Categories of one column


def automatic(encoder: Encoder, neurons: Any, rows: int) -> dict[str, Any]:
    """`groups` and `neurons` for a fit, where a column of many categories is a linear term.

    Such a term has one weight for each category and a penalty of its own, as a random effect has.
    In the network it would have a weight for each neuron too, and swamp the other inputs. Without
    such a column there is nothing to say.
    """
    if not (groups := _many_categories(encoder)):
        return {}
    apart = {j for own in groups.values() for j in own}
    sizes: dict[str, Any] = dict.fromkeys(groups, ())
    if rest := [j for j in encoder.free if j not in apart]:
        groups[OTHER_INPUTS] = rest
        sizes[OTHER_INPUTS] = default_neurons(rows, len(rest)) if neurons is None else neurons
    return {"groups": groups, "neurons": sizes}


def automatic_model(encoder: Encoder) -> dict[str, Any]:
    """The arguments of a default fit. A column of many categories is a linear kernel term."""
    return {"kernel": Automatic(_many_categories(encoder)), "standardize": "robust"}


def automatic_terms(encoder: Encoder, rows: int) -> dict[str, Kernel]:
    """The automatic model's kernels alone, to stand beside random effects."""
    automatic = Automatic(_many_categories(encoder))
    return automatic.kernels(rows, sorted(set(encoder.free) - automatic.columns_apart))


def by_features(encoder: Encoder, groups: Groups) -> Groups:
    """From groups of the table's columns to groups of their features."""
    chosen = columns_by_group(groups, len(encoder.header), tuple(encoder.header))
    return {
        group: [j for column in columns for j in encoder.positions[encoder.header[column]]]
        for group, columns in chosen.items()
    }


def kernel_by_features(encoder: Encoder, given: Any) -> Any:
    """From kernels on the table's columns to kernels on their features."""
    if isinstance(given, Mapping):
        return {name: kernel_by_features(encoder, own) for name, own in given.items()}
    if encoder.is_plain or not isinstance(given, Kernel):
        return given

    def moved(factor: Kernel) -> Kernel:
        if factor.columns is None:
            return factor
        own = factor._placed(len(encoder.header), tuple(encoder.header)).columns
        return factor.replace(
            columns=[j for i in own for j in encoder.positions[encoder.header[i]]]
        )

    return Sum(tuple(term._each(moved) for term in given._terms()))


def _many_categories(encoder: Encoder) -> dict[str, list[int]]:
    many = (name for name, own in encoder.categories.items() if len(own) > MOST_IN_A_NETWORK)
    return {
        f"categories of {name}": encoder.positions[name]
        for name in many
        if name not in encoder.fixed
    }
