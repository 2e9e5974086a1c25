from .anova_tables import anova_panels as anova_panels
from .directions import DirectionSettings as DirectionSettings
from .directions import study_directions as study_directions
from .mutants import MutantSettings as MutantSettings
from .mutants import study_mutants as study_mutants
