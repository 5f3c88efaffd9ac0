from .space import StateSpace as StateSpace
