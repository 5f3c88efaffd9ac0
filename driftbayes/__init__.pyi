from . import inference as inference
from . import models as models
from . import plots as plots
from . import simulate as simulate
from .checkpoint import CheckpointError as CheckpointError
from .checkpoint import load as load
from .estimators.drift import DriftClassifier as DriftClassifier
from .estimators.drift_gp import DriftGPClassifier as DriftGPClassifier
from .estimators.gp import GPClassifier as GPClassifier
from .estimators.kalman_particle import KalmanParticleClassifier as KalmanParticleClassifier
from .estimators.kernel_comparison import compare_kernels as compare_kernels
from .estimators.stream import DriftWarning as DriftWarning
from .filtering import CollapseWarning as CollapseWarning
from .filtering import ImpossibleObservationError as ImpossibleObservationError
from .filtering import ParticleFilter as ParticleFilter
from .filtering import UnfilterableModelError as UnfilterableModelError
from .inference.gp import IndefiniteKernelError as IndefiniteKernelError
from .limits import LimitError as LimitError
from .models import Batch as Batch
from .parallel import classify_streams as classify_streams
from .validation import CalibrationReport as CalibrationReport
from .validation import ReferenceWarning as ReferenceWarning
from .validation import ValidationReport as ValidationReport
from .validation import calibrate_filter as calibrate_filter
from .validation import sample_reference as sample_reference
from .validation import validate_filter as validate_filter

__version__: str
