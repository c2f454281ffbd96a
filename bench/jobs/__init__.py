"""The benchmark jobs. Each implementation imports its library lazily, so that a process loads only one library."""

from bench.jobs import core, inference, large, likelihood, many, studies

JOBS = {job.name: job for module in (core, many, large, likelihood, studies, inference) for job in module.JOBS}
