"""What training returns."""

from jax import Array

from jbrnn.core.trees import pytree, shown, static
from jbrnn.upscale import blocks


@pytree
class Filters:
    """The result of `upscale.fit`.

    Attributes:
        weights: (4096, taps, 4). For each class, from the taps less the pixel's own value to its
            four replacements less that value: upper left, upper right, lower left, lower right.
        counts: The training blocks in each class, with their 16 symmetric copies, (4096,).
        shrinkage: How many average blocks' worth of the global filter each class was given.
        rmse: The error on the training images' luminance, from 0 to 255.
        status: A `jbrnn.Status` value.
        window: The side of the filters' square, or None for the 4 x 3 block.
    """

    weights: Array
    counts: Array
    shrinkage: Array
    rmse: Array
    status: Array
    window: int | None = static(default=None)

    @property
    def taps(self) -> tuple[blocks.Offset, ...]:
        """Each tap's (row, column), counted from the pixel."""
        return blocks.taps(self.window)

    def __repr__(self) -> str:
        return f"Filters({shown(self, 'window', 'status', 'shrinkage', 'rmse')})"
