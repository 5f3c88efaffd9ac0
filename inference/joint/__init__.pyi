from .density import JointDensity as JointDensity
