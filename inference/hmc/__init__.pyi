from .chains import Chains as Chains
from .chains import Sample as Sample
from .kernel import Points as Points
