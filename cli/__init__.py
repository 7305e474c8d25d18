"""The commands. They parse arguments, call quant or runtime, and print."""

import atexit
import gc
import os

# These three take a third off a short command. The commands run a sample per thread, so BLAS's own
# threads would only spin; and nearly every object made at start-up lives until the process ends.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(200_000)
atexit.register(gc.freeze)
