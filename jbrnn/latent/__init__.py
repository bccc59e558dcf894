"""The forms of the latent Gaussian term: how V = K + T^-1 is factorized.

docs/extending.md shows how to add one.
"""

from jbrnn.latent.absent import Absent
from jbrnn.latent.dense import Dense
from jbrnn.latent.inducing import Inducing
from jbrnn.latent.interface import Factorization, Latent
from jbrnn.latent.kronecker import Kronecker
from jbrnn.latent.local import Local
from jbrnn.latent.repeated import Repeated
from jbrnn.latent.sparse import Sparse
from jbrnn.latent.traits import Traits

__all__ = [
    "Absent",
    "Dense",
    "Factorization",
    "Inducing",
    "Kronecker",
    "Latent",
    "Local",
    "Repeated",
    "Sparse",
    "Traits",
]
