"""The rule of thumb for the size of one hidden layer."""

import math

from jbrnn.core import checks


def hidden_size(rows: int, inputs: int, outputs: int = 1) -> tuple[int, int]:
    """The fewest and the most neurons that the rule suggests.

    For n rows, p inputs and q outputs it puts the number of weights between q n / (1 + log2 n) and
    (n + q) (p + q + 1) + q. Each neuron has p + q of them.

    >>> hidden_size(87, 16, 2)
    (1, 94)
    """
    sizes = {"rows": rows, "inputs": inputs, "outputs": outputs}
    n, p, q = (checks.whole_number(name, size, most=2**53) for name, size in sizes.items())
    fewest, most = q * n / (1 + math.log2(n)), (n + q) * (p + q + 1) + q
    return max(1, round(fewest / (p + q))), round(most / (p + q))


def default_neurons(rows: int, inputs: int, outputs: int) -> int:
    """The geometric middle of the rule's range, which grows too fast to follow past 64."""
    return min(round(math.sqrt(math.prod(hidden_size(rows, inputs, outputs)))), 64)
