from .inner import Effort as Effort
from .inner import InnerFilter as InnerFilter
from .record import Keys as Keys
from .record import Record as Record
