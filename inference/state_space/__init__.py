"""A PyMC model as the functions of one time step, and the structure that those have.

``named_tensors``  rewrites a model from ``pymc.dims`` with plain tensors
``distributions``  refuses those that no filter can work with
``axes``           knows how each operation passes an axis on, and ``time_axis`` which axis is time
``expansions``     rewrites operations that mix times, such as convolutions, in slices and look-ups
``observations``   reads the likelihoods off the model, and ``terms`` ties them to time, by their ``timing``
``unroll``         rewrites variables as their slices at steps 0, 1, 2, ...
``steps``          asks it for all that a step needs, until the steps repeat
``noise``          writes random draws as functions of standard normal noise, NaN where ``validity`` says so
``feeds``          checks each step's data, and ``delays`` how far back its rows read
``whole_paths``    computes the ``Deterministic``s that no single step can
``cutting``        cuts the unrolled graph into a ``stage`` for each step, and the prior of its ``parameters``
``check``          holds the result to the model's own densities and draws
``equations``      writes the stages as scalar formulas, in which ``structure`` finds what can be marginalised
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
