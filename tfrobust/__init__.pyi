from . import attacks as attacks
from . import data as data
from . import evaluation as evaluation
from . import gaussian_mixture as gaussian_mixture
from . import methods as methods
from . import networks as networks
from . import runs as runs
from .commands.export import export_model as export_model
from .commands.predict import predict as predict
from .commands.suggest import suggest_examples as suggest_examples
from .commands.sweep import run_sweep as run_sweep
from .commands.train import train as train
from .commands.tune import tune as tune
from .evaluation import Report as Report
from .evaluation import certify as certify
from .evaluation import evaluate as evaluate
from .modalities.text.threat import TextEdits as TextEdits
from .threats import L0 as L0
from .threats import L2 as L2
from .threats import Linf as Linf
from .threats import Wasserstein as Wasserstein
from .training import RobustModel as RobustModel
from .utils.errors import InputError as InputError
from .utils.errors import RunError as RunError

__version__: str
