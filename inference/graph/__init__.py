"""Running a PyTensor graph on many particles. Nothing here knows of time.

``interpreter``  runs any graph as NumPy calls, by the ``rules``; ``concrete`` and ``functions`` use it
``tracing``      runs it on ``scalars`` instead, which writes it out in the compiler's ``operations``
``algebra``      finds what form such a formula has
``program``      turns formulas into instructions for the ``machine``; a ``staged`` one calls on arrays too
``linking``      gives instructions their native ``kernels``, which are written on ``vectors``
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
