"""Metrics, splits and confidence intervals. The unit of resampling is always the task."""
