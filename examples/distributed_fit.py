"""One Poisson model whose rows are sharded across all devices, on one host or several.

One host, with its accelerators or with virtual CPU devices:

    XLA_FLAGS=--xla_force_host_platform_device_count=4 python examples/distributed_fit.py

Several hosts: start this on each, with --rank 0, 1 and so on. The coordinator is the host of rank 0, and
listens on that address without authentication, so choose one on a network that you trust.

    python examples/distributed_fit.py --coordinator HOST:PORT --processes 2 --rank 0
"""

import argparse

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxglm as jg

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument(
    "--rows", type=int, default=1_000_000, help="total row count, rounded down to a multiple of the device count"
)
parser.add_argument("--coordinator", help="HOST:PORT of rank 0")
parser.add_argument("--processes", type=int, default=1)
parser.add_argument("--rank", type=int, default=0)
arguments = parser.parse_args()

jax.config.update("jax_enable_x64", True)  # otherwise JAX converts the data to float32 on transfer
if arguments.coordinator:
    jax.distributed.initialize(
        arguments.coordinator,
        arguments.processes,
        arguments.rank,
        coordinator_bind_address=arguments.coordinator,
        cluster_detection_method="deactivate",
    )

# Each process simulates its local rows. A real job would read them from its partition of the files.
local_row_count = arguments.rows // jax.device_count() * jax.local_device_count()
rng = np.random.default_rng(jax.process_index())
X = np.column_stack([np.ones(local_row_count), rng.normal(size=(local_row_count, 3))])
y = rng.poisson(np.exp(X @ [0.5, 0.3, -0.2, 0.0]))

row_sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))
X, y = (jax.make_array_from_process_local_data(row_sharding, local_data) for local_data in (X, y))

# Every process must make the same calls, even for a result that only one of them prints.
summary = jg.glm_fit(X, y, family="poisson").summary()
if jax.process_index() == 0:
    print(f"{jax.device_count()} devices in {jax.process_count()} process(es)\n\n{summary}")
