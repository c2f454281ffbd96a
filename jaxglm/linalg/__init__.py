"""Design operators, bases and factorizations."""
