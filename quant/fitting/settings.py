"""The constants that steer `auto`. benchmarks/sweep.py shows what each is worth."""

import numpy as np

# Ranges

# Phones hold the input scale in fp16. This leaves it a factor of 4 to that format's end.
MAX_SCALE = 2.0**14
# Clipping errors all point one way and hit the strongest responses; rounding errors average out.
CLIP_WEIGHT = 3.0
# However small a channel seems by nature, its range is at least this times the median one.
QUIET_RANGE = 1 / 16
# The ranges that are tried, as multiples of the peak: in steps of half a dB.
RANGES = np.geomspace(1 / 32, 8, 97)
# The expected ratio of noise to signal at which a layer is of no use.
RUINED_LAYER = 0.01

# Equalization

# The widest channel sets the step. A norm of this order stands in for that maximum: it is smooth,
# and it leaves more headroom, and larger weights, to the channels that matter less.
NORM_ORDER = 6
# Keeps blobs and weights far from the ends of fp16.
MAX_GAIN = 128

# Scale layers

# The levels that zero may go to. The middle comes first, so that it wins a tie.
ZEROS = (0, -127, -112, -96, -64, -32, 32, 64, 127)
# A Scale layer must divide a layer's expected noise by this much to be tried.
WORTH_A_SCALE_LAYER = 1.4

# Smoothing and column scales

# A layer that multiplies or shifts each column must divide a layer's expected noise by this much.
WORTH_A_PRODUCT = 1.25
# Smoothing takes each feature to reach at least this share of the median peak.
QUIET_FEATURE = 1 / 4
MOST_SMOOTHED = 32
# No output is stretched beyond this, which leaves a factor of 32 to fp16's end.
MOST_STRETCHED = 2048

# GPTQ

# Wider layers are cut into independent blocks, since the work grows with the width squared.
MAX_BLOCK = 640
# Few windows show correlations that are not there, and miss inputs that are seldom active. So
# the damping grows with the columns per window, and a part of it is the mean input's variance.
DAMPING_PER_COLUMN = 0.25
SHARED_DAMPING = 0.25

# Mixed precision

# How much larger than with every layer in int8 the .bin may be. On a PC, bytes matter less.
MOST_GROWTH = {"arm": 0.2, "vulkan": 0.2, "compiled": 0.2, "x86": 0.35}
# Models of sound are small, as they have to keep up with it, and their noise is heard.
MOST_GROWTH_OF_SOUND = 1.0
# These come next, where the check or a requirement calls for more accuracy. Float is 1.
RESCUE_GROWTHS = (0.5, 0.75, 0.9, 0.97, 2)
# Within a limit, 10% more bytes must save 1% of the float model's time.
SIZE_PRICE = 0.1
# The dB that it must bring to spend the float model's whole time.
PRICE_DB = 40
# Under this ratio of noise to signal, 35 dB, there is little left to gain.
ENOUGH = 10**-3.5

# The check

# Under the first score in stock ncnn, in dB, more is kept float. Under the second, none is written.
SOUND_DB = 15
USABLE_DB = 10
# Each further try is expected to gain this many dB.
RETRY_DB = 5
# A few samples can miss all that KL or min-max clips, so either has to win by this much, twice.
BASELINE_MARGIN_DB = 2
