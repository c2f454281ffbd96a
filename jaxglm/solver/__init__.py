"""The damped Newton iteration, as pure JAX that follows the caller's dtype."""
