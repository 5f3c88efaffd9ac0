"""From a PyMC model's graph to the functions of one time step.

``distributions`` refuses those that no filter can work with
``observations``  reads the likelihood terms off the model
``axes``          knows how each operation passes an axis on, and so which axes are time
``unroll``        rewrites variables as their slices at steps 0, 1, 2, ...
``steps``         asks it for all that a step needs, until the steps repeat
``noise``         writes random draws as functions of standard normal noise
``stages``        cuts the unrolled graph between steps; what crosses a cut is the state
``check``         confirms that the one-step densities add up to the model's own
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
