from .base import FunctionScorer as FunctionScorer
from .base import Score as Score
from .base import score_samples as score_samples
from .baselines import LengthScorer as LengthScorer
from .baselines import LogprobScorer as LogprobScorer
from .baselines import NgramScorer as NgramScorer
from .probe import ProbeScorer as ProbeScorer
