from .interpreter import BatchedFunction as BatchedFunction
