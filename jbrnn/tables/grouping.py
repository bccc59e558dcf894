"""Which features go to which network."""

from typing import Any

from jbrnn.networks.building import Groups, columns_by_group
from jbrnn.networks.starts import default_neurons
from jbrnn.tables.encoder import Encoder

MAIN = "other inputs"
MOST_IN_A_NETWORK = 30  # Categories of one column


def automatic(encoder: Encoder, neurons: Any, rows: int) -> dict[str, Any]:
    """`groups` and `neurons` for a fit, where a column of many categories is a linear term.

    Such a term has one weight for each category and a penalty of its own, as a random effect has.
    In the network it would have a weight for each neuron too, and swamp the other inputs. Without
    such a column there is nothing to say.
    """
    many = [name for name, own in encoder.categories.items() if len(own) > MOST_IN_A_NETWORK]
    if not many:
        return {}
    groups = {f"categories of {name}": encoder.positions[name] for name in many}
    sizes: dict[str, Any] = dict.fromkeys(groups, ())
    if rest := [j for j, (name, _) in enumerate(encoder.sources) if name not in many]:
        groups[MAIN] = rest
        sizes[MAIN] = default_neurons(rows, len(rest)) if neurons is None else neurons
    return {"groups": groups, "neurons": sizes}


def by_features(encoder: Encoder, groups: Groups) -> Groups:
    """From groups of the table's columns to groups of their features."""
    chosen = columns_by_group(groups, len(encoder.header), tuple(encoder.header))
    return {
        group: [j for column in columns for j in encoder.positions[encoder.header[column]]]
        for group, columns in chosen.items()
    }
