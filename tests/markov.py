"""The form that docs/extending.md adds, taken from that page."""

import re

import jax
import jax.numpy as jnp

import jbrnn
from tests.cases import ROOT

_PAGE = (ROOT / "docs/extending.md").read_text()
SOURCE = re.search(r"```python\n(from jax import lax.*?)\n\n\ntimes = ", _PAGE, re.DOTALL)[1]

_names = {"jax": jax, "jnp": jnp, "jbrnn": jbrnn, "__name__": __name__}
exec(SOURCE, _names)
Markov = _names["Markov"]
