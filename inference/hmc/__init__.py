"""Hamiltonian Monte Carlo for many particles at once. Nothing here knows of models or of time.

``metric``     fits a Gaussian to draws and their gradients
``kernel``     makes one move
``chains``     tunes the moves, and repeats them until the chains agree
``tempering``  carries particles from one density to another, and gives the ratio of their masses
``posterior``  puts these together, for draws of a density and its mass
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
