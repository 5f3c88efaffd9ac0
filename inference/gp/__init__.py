"""Inference for the softmax Gaussian process: Laplace's method, the search for relevance, and sampling."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
