"""Cross-validation, the bootstrap and model comparison: batches of refits of an estimate."""
