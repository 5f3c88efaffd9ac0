from .density import JointDensity as JointDensity
from .density import discrete_unknowns as discrete_unknowns
from .outcomes import Outcomes as Outcomes
from .outcomes import outcomes_of as outcomes_of
from .table import Table as Table
from .table import carried_over as carried_over
