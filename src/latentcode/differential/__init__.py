"""Differential testing: run a task's candidates on the same inputs, and find where their behaviour differs."""
