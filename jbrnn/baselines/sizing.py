"""The rule of thumb for the size of one hidden layer."""

import math

from jbrnn.core import checks


def hidden_size(rows: int, inputs: int, outputs: int = 1) -> tuple[int, int]:
    """The fewest and the most neurons that the rule suggests.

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
    sizes = {"rows": rows, "inputs": inputs, "outputs": outputs}
    n, p, q = (checks.whole_number(name, size, most=2**53) for name, size in sizes.items())
    lower, upper = q * n / (1 + math.log2(n)), (n + q) * (p + q + 1) + q
    return max(1, round(lower / (p + q))), round(upper / (p + q))


def default_neurons(rows: int, inputs: int, outputs: int) -> int:
    """The geometric mean of the rule's bounds, capped at 64 because it grows quickly."""
    return min(round(math.sqrt(math.prod(hidden_size(rows, inputs, outputs)))), 64)
