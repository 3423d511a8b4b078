"""What a resume raises and warns of. They live here so that iterators can use them without importing torch."""

import warnings


class ResumeError(ValueError):
    """The run in a checkpoint cannot be continued as things now stand.

    Attributes:
        has_cure: Whether the message already advises `resume_data=False`. If not, the Trainer adds that advice.
    """

    has_cure = False

    def __init__(self, *args: object, has_cure: bool = False) -> None:
        super().__init__(*args)
        self.has_cure = has_cure


class ResumeWarning(UserWarning):
    """A resume is slower or less exact than the contract promises."""


def warn_resume(message: str) -> None:
    warnings.warn(message, ResumeWarning, stacklevel=2)
