"""Random generators for computations that store, replay or spawn their stream."""

import numpy as np
from numpy.random import BitGenerator, Generator, RandomState, SeedSequence

from jaxglm.arrays import Seed


def create_private_generator(seed: Seed) -> Generator:
    """Return a spawnable generator that shares no state with `seed`.

    A stateful `seed` advances, so successive calls differ. Its `spawn` cannot be used instead: that ignores the
    state of a jumped generator, and a keyed one has no `SeedSequence`.
    """
    if isinstance(seed, Generator | BitGenerator | RandomState):
        seed = np.random.default_rng(seed).integers(2**63, size=4)
    elif isinstance(seed, SeedSequence):  # spawning would increment its `n_children_spawned`
        seed = SeedSequence(seed.entropy, spawn_key=seed.spawn_key, pool_size=seed.pool_size)
    return np.random.default_rng(seed)
