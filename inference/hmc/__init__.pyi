from .chains import Sample as Sample
from .chains import gradients_within as gradients_within
from .kernel import Points as Points
from .posterior import log_mass as log_mass
from .posterior import sample as sample
from .tempering import temper as temper
