"""Every performance threshold, with its reason. None of them changes a result beyond the solver's tolerance."""

# --- Choice of plan ---

# A design up to this size is formed and solved in one compiled call. A larger one gains more from a second core.
MAX_DENSE_ELEMENTS = 1 << 19

# A Gram matrix of this order takes 800 MB.
MAX_GRAM_COLUMNS = 10_000

# Beyond these column counts no Gram matrix is formed. Its cost is quadratic in the columns, and that of L-BFGS linear.
MAX_GRAM_COLUMNS_BY_SOLVER = {"auto": 3000, "lbfgs": 500, "irls": MAX_GRAM_COLUMNS}

# A log-density is expensive enough to repay a pilot fit and several threads beyond this many rows.
MAX_DENSITY_ROWS = 1 << 15

# From this many indicator columns in one factor, eliminating them first avoids work cubic in their number.
MIN_SCHUR_COLUMNS = 100

# A fit this small compiles without optimisation, which would take hundreds of fits to repay.
MAX_UNOPTIMIZED_ROWS, MAX_UNOPTIMIZED_COLUMNS = 256, 16

# A call to an accelerator costs milliseconds, so smaller work stays on the host.
MIN_ACCELERATOR_ELEMENTS = 1 << 19

# What the compiled loop holds at once, to decide whether the rows fit in device memory.
IN_MEMORY_DESIGN_COPIES, IN_MEMORY_VECTORS = 3, 32

# The memory of a device that does not report it.
DEFAULT_DEVICE_BYTES = 1 << 32

# Rows reach a device several times faster in pieces, which the host's threads send in parallel.
TRANSFER_ELEMENTS, MAX_TRANSFERS = 1 << 19, 32

# On the host, a smaller array is passed with each call faster than it is transferred in advance.
MAX_PER_CALL_ELEMENTS = 4096

# --- Compiled programs ---

# A session uses tens of programs. The limit bounds the memory of one that keeps defining new families.
MAX_LOADED_PROGRAMS = 2048

# A program takes about half a megabyte on disk, so this holds those of many analyses and a few versions.
MAX_CACHE_BYTES = 512 << 20

# --- Padding ---

# Below these row counts, the time of a fit is nearly all overhead. A batch pays for the padding of every model.
MIN_PADDED_ROWS, MIN_PADDED_BATCH_ROWS = 256, 64

# Padded row counts for each doubling. Up to the limit, 50% of padding costs less than more compilations; then 25%.
MAX_COARSELY_PADDED_ROWS, COARSE_SIZES_PER_DOUBLING, FINE_SIZES_PER_DOUBLING = 1024, 2, 4

# Thousands of short models are padded only to whole vector registers.
TIGHT_ROW_STEP = 8

# Up to this many rows, padded columns cost little and save the next formula a compilation.
MAX_SMALL_ROWS = 8192

# The minimum and the step of a padded column count. The cost of a column grows with the rows and with the models.
SMALL_FIT_COLUMN_PADDING, FIT_COLUMN_PADDING = (16, 16), (4, 4)
SMALL_BATCH_COLUMN_PADDING, BATCH_COLUMN_PADDING = (8, 4), (2, 2)

# Tables of unique responses are padded to a power of two from this size, so that most counts share one shape.
MIN_UNIQUE_RESPONSE_SLOTS = 32

# Integer responses index a table directly, with no sort, if it is this small and much shorter than the rows.
MAX_DIRECT_RESPONSE_VALUE, MIN_ROWS_PER_DIRECT_RESPONSE = 1024, 8

# Sorting a longer response costs more than its unique values save.
MAX_SORTED_RESPONSE_ROWS = 1 << 16

# Two size classes of groups share a compiled shape if that adds fewer padded rows than this.
MAX_GROUP_PADDING_ROWS = 1 << 17

# Elementwise functions compile for two lengths: one with little padding, and one with few calls.
SHORT_ROWWISE_BLOCK, LONG_ROWWISE_BLOCK = 1 << 11, 1 << 15

# --- Streaming ---

# A block of 4 MB amortises its call.
STREAMING_BLOCK_ELEMENTS = 1 << 19

# A shorter block does not repay its Gram matrix, and the vectors of a longer one exceed the cache.
MIN_BLOCK_ROWS, MAX_BLOCK_ROWS = 1 << 8, 1 << 15

# A partial block costs as much as a full one, so up to this many blocks are shortened to divide the rows evenly.
MAX_FITTED_BLOCKS = 12

# Shortened dense blocks number at least 4, for the threads, and have one of 16 lengths, to limit compilations.
MIN_FITTED_BLOCKS, FITTED_BLOCK_LENGTH_COUNT = 4, 16

# A sparse block has few elements in each row, so it needs this many rows to amortise SciPy's overhead.
SPARSE_BLOCK_ROWS = 1 << 16

# Categorical rows are cheap, so their blocks are long. The upper limit bounds memory.
MIN_CATEGORICAL_BLOCK_ROWS, MAX_CATEGORICAL_BLOCK_ROWS = 1 << 16, 1 << 19

# Each categorical block returns a whole Gram matrix, so it takes one row for this many entries of that matrix.
GRAM_ENTRIES_PER_CATEGORICAL_ROW = 8

# With more Gram entries than this for each row, a second block costs more than a second thread saves.
MAX_SPLIT_GRAM_ENTRIES_PER_ROW = 16

# Block lengths of a categorical design are multiples of this, so that similar data share a compiled function.
CATEGORICAL_BLOCK_STEP = 1 << 12

# Rows with several linear predictors are expensive, and a pilot fit takes at least one block.
MAX_DENSITY_BLOCK_ROWS = 1 << 13

# The scales of a problem only set tolerances and step bounds, so a sample of this size is accurate enough.
SCALE_SAMPLE_ROWS = 4096

# A sample with this many rows for each column usually proves full rank, which saves a pass over all the rows.
RANK_SAMPLE_ROWS_PER_COLUMN = 16

# Blocks that are prepared and dispatched while an earlier one runs.
PREFETCHED_CALLS = 2

# Passes that a large fit may spend looking for a valid start. Recovery finds one in fewer.
MAX_BLOCKED_START_ITER = 12

# A pilot fit takes an eighth of the rows, if that determines the coefficients, and is abandoned if it converges slowly.
PILOT_DIVISOR, MIN_PILOT_ROWS_PER_COLUMN, MAX_PILOT_ITER = 8, 20, 15

# A smaller pilot fit costs as much in calls as it saves in rows.
MIN_PILOT_ROWS = 4096

# A sample of more than this fraction of the rows costs as much as the passes that it saves.
MAX_PILOT_FRACTION = 0.5

# A pilot fit need not be more accurate than its sampling error.
PILOT_TOLERANCE_PER_COLUMN = 0.1

# After this many passes from the pilot fit's start, a cold start is likely to converge sooner.
MAX_ITER_AFTER_PILOT = 25

# With fewer rows, the pilot fit's Hessian costs more in extra passes than it saves.
MIN_PILOT_HESSIAN_ROWS_PER_COLUMN = 300

# From this many columns, a Hessian costs as much as ten passes or more.
MIN_WIDE_COLUMNS = 200

# A Hessian is recomputed when a step exceeds this fraction of the last. A wide design tolerates slower steps.
MAX_REUSE_CONTRACTION, MAX_WIDE_REUSE_CONTRACTION = 0.4, 0.7

# Secant pairs that L-BFGS keeps. They cost little beside a pass over the rows.
LBFGS_MEMORY = 30

# --- Batches ---

# Most models converge in this many iterations. The others would delay their whole `vmap` call.
FIRST_PASS_ITER = 12

# Bounds the memory of the cache of separation tests, by pattern of responses.
MAX_CACHED_SEPARATIONS = 4096

# The total size of that cache's keys, each of which has one byte for each row.
MAX_SEPARATION_KEY_BYTES = 1 << 24

# Up to this size, the products of column pairs are stored, so that a batch's Gram matrices are one matrix product.
MAX_COLUMN_PRODUCT_BYTES = 1 << 27

# A few arrays of this many elements stay in a CPU's cache.
VMAP_ELEMENTS = 1 << 15

# A wider `vmap` call waits longer for its slowest model.
MAX_VMAP_WIDTH = 128

# A product with a shared design is efficient from this many models, or from 2 for each column if that is fewer.
MATMUL_BATCH_MODELS, VMAP_MODELS_PER_COLUMN = 32, 2

# A chunk of the first size amortises its call. It may grow to the second to hold MATMUL_BATCH_MODELS models.
CPU_CHUNK_ELEMENTS, MAX_CPU_CHUNK_ELEMENTS = 1 << 18, 1 << 20

# A chunk exceeds 512 models only if the batch still has 8 chunks, so that the threads finish together.
MAX_UNSPLIT_CHUNK_MODELS, MIN_CPU_CHUNKS = 512, 8

# A model's Newton steps cost as much as this many more rows.
MODEL_OVERHEAD_ELEMENTS = 128

# An accelerator is faster than the host, whose threads need several chunks to prepare in parallel.
ACCELERATOR_CHUNKS, MIN_ACCELERATOR_CHUNK_ELEMENTS = 16, 1 << 19

# The host would incur page faults on larger arrays for every chunk.
MAX_TRANSFERRED_CHUNK_ELEMENTS = 1 << 21

# An upper bound on what a compiled batch allocates for each input element.
DEVICE_BYTES_PER_ELEMENT = 128

# In a smaller design, starting refits from the full fit's derivatives saves less than it takes to compile.
MIN_SHARED_DERIVATIVE_ELEMENTS = 4096

# From this many columns, a resample's Gram matrix costs more than the extra steps that a reused one needs.
MIN_HESSIAN_REUSE_COLUMNS = 16

# With fewer rows for each column, a resample's Hessian is too far from the full fit's to stand in for it.
MIN_HESSIAN_REUSE_ROWS_PER_COLUMN = 200

# Columns of a float32 scan that are recomputed in float64 in one call. Few need it.
SCAN_FALLBACK_COLUMNS = 16

# Bounds the memory of a bootstrap nested in a study.
STUDY_RESAMPLES_PER_BATCH = 1 << 18

# --- Linear algebra ---

# Up to this order, a batch of sweeps is faster than a LAPACK call for each matrix.
MAX_SWEEP_ORDER = 32

# A larger matrix exceeds the cache, and its Gram product is nearly twice as fast in tiles.
MAX_UNTILED_ELEMENTS = 1 << 17

# A tile of this many rows stays in cache.
GRAM_TILE_ROWS = 512

# With fewer rows for each entry, a table of crossed factors costs more to clear and to read than it saves.
MIN_ROWS_PER_CROSSED_LEVEL = 16

# Puts most of the work of Gram-Schmidt into matrix products.
GRAM_SCHMIDT_BLOCK_COLUMNS = 64

# --- Host arrays and threads ---

# NumPy work on blocks of 2 MB amortises Python's overhead and bounds temporary arrays.
HOST_BLOCK_ELEMENTS = 1 << 18

# Responses read at once for log-likelihoods: enough for every thread to have several elementwise blocks.
RESPONSE_BLOCK_ELEMENTS = 1 << 20

# Elements in a block of an average prediction, which evaluates the formula once for each block.
AVERAGE_BLOCK_ELEMENTS = 1 << 19

# Bounds the memory of the quadrature behind prediction intervals.
PREDICTION_LIMIT_BLOCK_ROWS = 1 << 15

# Writing a row-major matrix by column is fast only while its rows stay in cache.
COLUMN_WRITE_ELEMENTS = 1 << 17

# With fewer rows in a block, the Python loop over its columns costs more than the cache saves.
MIN_COLUMN_WRITE_ROWS = 2048

# polars encodes a longer column faster than it exports its strings.
MAX_UNCODED_STRINGS = 4000

# These rows rule out most columns as the intercept, which avoids a pass over each.
INTERCEPT_PROBE_ROWS = 100

# These rows usually show that a column has a third value, which avoids a pass over it.
BINARY_PROBE_ROWS = 64

# These rows usually contain every level of a factor, which avoids a pass over the column.
LEVEL_PROBE_ROWS = 1 << 15

# An input up to this size is copied. A larger one is read in place, and verified by its checksum.
MAX_COPIED_ELEMENTS = 1 << 19

# Copying a smaller array costs less than reading its address to align it.
MIN_ALIGNED_BYTES = 1 << 16

# Fits in the L2 cache, so that the finiteness check of a block does not read main memory again.
CHECKSUM_BLOCK_BYTES = 1 << 19

# A thread must repay its start, and a few threads saturate the memory bus.
MIN_CHECKSUM_BLOCKS_PER_THREAD, MAX_CHECKSUM_THREADS = 16, 8

# Bounds the time that a wide frame adds to a fit.
MAX_PROTECTED_UNUSED_COLUMNS = 32

# Small jobs go to a thread in partitions, since submitting each would add much to its time.
MAX_JOBS_PER_PARTITION = 32

# The Python part of each job is serial, so more threads than this only contend for the interpreter lock.
MAX_THREADS = 16

# One job running and one queued keep a thread busy, and bound the memory of pending inputs.
PENDING_JOBS_PER_THREAD = 2

# BLAS runs a product up to both of these sizes on one thread, so it needs no limit.
MAX_UNTHREADED_BLAS_ROWS, MAX_UNTHREADED_BLAS_ELEMENTS = 10_000, 1 << 15

# A wide design needs BLAS threads for its factorizations. They are limited up to one column for each 100 rows,
# clipped to this range.
BLAS_LIMIT_ROWS_PER_COLUMN, BLAS_LIMIT_COLUMN_RANGE = 100, (400, 1200)

# Work outside the thread pool has no other parallelism, so it gains from BLAS threads beyond this many columns.
MAX_SERIAL_BLAS_LIMIT_COLUMNS = 32
