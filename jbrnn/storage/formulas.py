"""A formula's model as a file holds it.

Its own class, `jbrnn.mixed.MixedModel`, lies above this layer and needs optional packages. So it is
imported only when such a file is loaded.
"""

import abc
import pkgutil
from typing import Any, NamedTuple

from jbrnn.posterior.model import Model


class FormulaRecord(NamedTuple):
    """The engine's model, with the design and any markers' tests as JSON."""

    model: Model
    design: str
    markers: str

    def restored(self) -> Any:
        """Returns the `jbrnn.mixed.MixedModel`."""
        return pkgutil.resolve_name("jbrnn.mixed:MixedModel").of_record(self)


class SavedAsFormula(abc.ABC):
    """A result that `save` writes as a `FormulaRecord`."""

    @abc.abstractmethod
    def as_record(self) -> FormulaRecord:
        """Returns all that its file holds."""
