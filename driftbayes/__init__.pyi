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
from .filtering.validation import CalibrationReport as CalibrationReport
from .filtering.validation import ReferenceWarning as ReferenceWarning
from .filtering.validation import ValidationReport as ValidationReport
from .filtering.validation import calibrate_filter as calibrate_filter
from .filtering.validation import sample_reference as sample_reference
from .filtering.validation import validate_filter as validate_filter
from .inference.gp import IndefiniteKernelError as IndefiniteKernelError
from .limits import LimitError as LimitError
from .models import Batch as Batch
from .parallel import classify_streams as classify_streams

__version__: str
