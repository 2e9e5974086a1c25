from .scoring import compute_rewards as compute_rewards
from .trainers import compute_score as compute_score
from .trainers import compute_score_batch as compute_score_batch
from .trainers import make_trl_reward as make_trl_reward
