"""Benchmarks of jaxglm against other GLM libraries, called peers."""
