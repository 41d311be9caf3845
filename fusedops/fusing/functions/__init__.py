"""torch's functions and methods on traced tensors. Importing the modules fills the two tables."""

from fusedops.fusing.functions import (
    activations,
    elementwise,
    factories,
    losses,
    products,
    reductions,
    shorthands,
    views,
)
from fusedops.fusing.functions.table import FUNCTIONS, METHODS

__all__ = [
    "FUNCTIONS",
    "METHODS",
    "activations",
    "elementwise",
    "factories",
    "losses",
    "products",
    "reductions",
    "shorthands",
    "views",
]
