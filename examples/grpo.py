"""Train a policy with GRPO on latentcode's reward. Install trl first."""

import argparse

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from latentcode.rewards import make_trl_reward

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--policy", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--probe", help="default: the small probe")
parser.add_argument("--steps", type=int, default=2)
parser.add_argument("--output", default="grpo-output")
options = parser.parse_args()

# A row with tests is judged by them, in the sandbox. The probe alone scores the others.
rows = [
    {"prompt": [{"role": "user", "content": "Write double(x) in Python."}], "tests": "assert double(3) == 6"},
    {"prompt": [{"role": "user", "content": "Write negate(x) in Python."}], "tests": None},
]
config = GRPOConfig(
    output_dir=options.output,
    max_steps=options.steps,
    num_generations=4,
    per_device_train_batch_size=8,
    max_completion_length=48,
    logging_steps=1,
    bf16=False,
    activation_checkpointing=False,
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
)
reward = make_trl_reward(options.probe)
trainer = GRPOTrainer(options.policy, reward_funcs=reward, args=config, train_dataset=Dataset.from_list(rows))
trainer.train()
