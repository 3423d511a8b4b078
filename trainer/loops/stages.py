from enum import Enum


class Stage(str, Enum):
    """Where a fit is. The values are written to checkpoints."""

    BETWEEN_EPOCHS = "between epochs"
    EPOCH_START = "epoch start"
    BATCH = "batch"
    BATCH_END = "batch end"
    VALIDATION = "validation"
    EPOCH_END = "epoch end"
