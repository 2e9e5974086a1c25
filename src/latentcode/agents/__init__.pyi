from .horizon import HorizonSettings as HorizonSettings
from .horizon import study_horizon as study_horizon
from .importers import import_runs as import_runs
from .labeling import label_runs as label_runs
from .labeling import load_repositories as load_repositories
from .monitor import Monitor as Monitor
from .monitor import fit_monitor as fit_monitor
from .trajectories import load_runs as load_runs
