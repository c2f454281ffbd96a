"""A family's elementwise functions, evaluated on NumPy arrays."""
