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
        shrinkage: The regularization strength, counted in average blocks, a scalar.
        rmse: The error on the training images' luminance, on a scale of 0 to 255, a scalar.
        status: A `jbrnn.Status` value, a scalar.
        window: The side of the filters' square, or None for the 4 x 3 block.
        taps: Each tap's (row, column) offset from the pixel. There are 11, or window^2 - 1.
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
