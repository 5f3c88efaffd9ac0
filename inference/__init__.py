"""How posteriors are computed: sequential Monte Carlo, moment filters, Laplace and NUTS."""

import lazy_loader

from .compile_cache import install as _guard_compiled_code

_guard_compiled_code()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
