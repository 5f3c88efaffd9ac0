"""Sequential Monte Carlo: numerical primitives, and a particle filter derived from a PyMC model.

The primitives need only Numba, and may be called from other compiled code. Names load on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
