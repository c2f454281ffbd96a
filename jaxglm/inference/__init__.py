"""Inference from one estimate: covariances, intervals, tests, predictions and diagnostics."""
