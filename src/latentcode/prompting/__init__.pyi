from .study import PromptSettings as PromptSettings
from .study import study_tests as study_tests
