"""Numerical primitives that know nothing of models. Other compiled code may call the compiled ones."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
