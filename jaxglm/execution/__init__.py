"""Execution plans, and the in-memory, streaming and batch executors."""
