"""The constants of the automatic recipe. docs/reference/defaults.md explains them to users.

They were tuned with benchmarks/defaults.py, time_to_accuracy.py and jobs.py. *Skill* is how well a
model already does its task: 0 if it only guesses, and 1 if it is always right.
"""

# What a run computes.
MIN_COSTLY_FLOPS = 50e6  # A cheaper forward pass is not worth any shortcut.
MIN_PRETRAINED_SPREAD = 2.0  # How much more its filters' sizes vary than random ones would.
MIN_TRANSFER_SAMPLES = 100  # With fewer, freezing saves little, and label smoothing overfits.
FROZEN_SHARES = (0.25, 0.4)  # Of a pretrained model's layers, with up to FROZEN_SAMPLES samples.
FROZEN_SHARES_FOR_TEXT = (0.6, 0.7)
FROZEN_SAMPLES = 2000  # With more, the shares fall in proportion.
MIN_BATCH_SIZE = 8
MIN_TRANSFER_STEPS = 200  # The batch size is halved until a run has this many steps.
MIN_NEW_HEAD_STEPS = 60  # The epochs are raised until a run with a new head has this many.
CACHED_VIEWS = 4
LOW_RES_SHARE = 0.6  # Of the epochs.
LABEL_SMOOTHING = 0.1
MIN_IMBALANCE = 4  # Classes are balanced if the largest has this many times the smallest's samples.

# The learning rate of centred steps is LR_PER_MODEL / (trained layers + LR_EXTRA_LAYERS). It falls
# with the square root of how far the number of steps is outside FULL_LR_STEPS.
LR_PER_MODEL = 0.5
LR_EXTRA_LAYERS = 6
FULL_LR_STEPS = (60, 1000)
DENSE_LR_FACTOR = 2  # The gradient of boxes or a mask is less noisy than that of one label.
LAYER_DECAY = 0.97  # For a pretrained model.
MAX_WARMUP_STEPS = 500
# Round learning rates are easy to type, and hide floating-point differences between machines.
ROUND_MANTISSAS = (1, 1.5, 2, 3, 5, 7, 10)

# The line search, for a model with skill to lose and for steps that are not centred.
LOW_SKILL = 0.3
HIGH_SKILL = 0.7
# The learning rate as a multiple of the largest stable one, at low and at high skill. Near a
# minimum, one update overshoots sooner than a run does, because a run's gradients mostly cancel.
LR_MULTIPLIER_RANGE = (0.6, 3.0)
# Gradient noise adds up in runs that are longer than this, and with batches that are smaller.
REFERENCE_STEPS = 200
REFERENCE_BATCH_SIZE = 32
MAX_RELATIVE_UPDATE = 0.3  # One step's change relative to the weights, summed over all layers.
RECOVERY_LR_FACTOR = 1 / 8  # For a run that only has to win back what quantization lost.
SAFE_LR_DIVISOR = 10  # The optimizer's default learning rate over this is safe for any model.

# With up to FEW_SAMPLES, a model with skill gets an L2-SP penalty. It is just so strong that, to
# first order, the loss may fall by (samples / SAMPLES_TO_FIT)² of itself. A run of fewer than
# STEPS_TO_FIT steps cannot settle, so its samples count less in proportion.
FEW_SAMPLES = 200
DENSE_LABELS = 8  # An image with boxes or a mask counts as this many samples.
MIN_SKILL_TO_KEEP = 0.15  # Few samples measure skill roughly, so a modest skill counts.
SAMPLES_TO_FIT = 3
STEPS_TO_FIT = 20
L2_SP_LR_FACTOR = 1 / 3  # The penalty acts only after the first steps, so those must be small.

# The head stage.
MIN_STEPS_WITHOUT_HEAD_STAGE = 15
MIN_SAMPLES_TO_REFIT_HEAD = 100
HEAD_STAGE_STEPS = 1000
MAX_HEAD_EPOCHS = 30
MAX_HEAD_STEPS_PER_EPOCH = 2000  # With longer epochs, only a new head gets a head stage.

# The probe samples are this share of those that all epochs see, within limits.
PROBE_SHARE = 1 / 32
PROBE_SAMPLES = (24, 64)
PROBE_BATCH_SIZES = (5, 32)
OVERCONFIDENT_LOSS_RATIO = 1.5  # Relative to the loss of outputs that are all zero.

# Rollback.
CHECKS_PER_RUN = 20
MIN_STEPS_BETWEEN_CHECKS = 12
SUSPICIOUS_RISE = 1.3  # Weights are good while the loss is below this multiple of its lowest.
# The run has diverged once the loss has risen this share of the way from its lowest to that of
# guessing. At the last step the learning rate is near 0, so noise excuses less.
DIVERGED_SHARE = 0.7
DIVERGED_SHARE_AT_END = 0.1
ROLLBACK_LR_DIVISOR = 3

# `--time-budget`.
PLANNED_SHARE = 0.85  # Of the time that is left, since timing a few steps is not exact.
MIN_BUDGETED_EPOCHS = 3  # More layers are frozen if fewer epochs fit.
MAX_BUDGETED_EPOCHS = 100
FREE_EPOCHS_FACTOR = 1.1  # Even the shortest run gets the epochs that add so little to its time.
TIMED_SECONDS = 0.4  # Of steps on new samples.
START_AND_END_SECONDS = 1.0  # For starting Python, and for writing the files.
STEP_OVERHEAD_SECONDS = 1e-4  # For the callbacks and the progress bar.
COMPILATIONS = 3  # For steps, for evaluations and for the export.
LOW_RES_SAVING = 0.3  # Of a step's time. Less than the pixels suggest, as measured on DeepLab.
