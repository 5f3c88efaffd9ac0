"""Bayesian classification of drifting streams and wide tables.

A model is declared once, in PyMC. The online filter and the NUTS reference both come from that declaration.
The public names are listed in ``__init__.pyi`` and imported on first use, because PyMC takes seconds to load.
"""

import os

import lazy_loader

from .cache_folders import redirect_unwritable_caches as _redirect_unwritable_caches
from .checkpoint.release import names as _released_names

# In a checkout, models/ and inference/ lie beside this folder; in a wheel they lie inside it.
if not os.path.isdir(os.path.join(__path__[0], "models")):
    __path__.append(os.path.dirname(__path__[0]))

_redirect_unwritable_caches()
_released_names.install()

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
