"""The rule of thumb for the size of one hidden layer."""

import math

from jbrnn.core import checks

_MOST_DEFAULT_NEURONS = 64


def hidden_size(rows: int, inputs: int, outputs: int = 1) -> tuple[int, int]:
    """Returns the fewest and the most neurons that the rule suggests.

    For n rows, p inputs and q outputs it puts the number of weights between q n / (1 + log2 n) and
    (n + q) (p + q + 1) + q. Each neuron has p + q of them.

    Args:
        rows: The number of training rows, n.
        inputs: The number of inputs, p.
        outputs: The number of outputs, q.

    Returns:
        The lower and the upper bound on the hidden layer's size, as Python integers.

    >>> hidden_size(87, 16, 2)
    (1, 94)
    """
    n = checks.whole_number("rows", rows, most=2**53)
    p = checks.whole_number("inputs", inputs, most=2**53)
    q = checks.whole_number("outputs", outputs, most=2**53)
    fewest_weights = q * n / (1 + math.log2(n))
    most_weights = (n + q) * (p + q + 1) + q
    return max(1, round(fewest_weights / (p + q))), round(most_weights / (p + q))


def default_neurons(rows: int, inputs: int, outputs: int) -> int:
    """Returns the geometric mean of the rule's bounds, capped because it grows quickly."""
    fewest, most = hidden_size(rows, inputs, outputs)
    return min(round(math.sqrt(fewest * most)), _MOST_DEFAULT_NEURONS)
