"""What a resume raises and warns of. They live here so that iterators can use them without importing torch."""

import warnings
from collections.abc import Mapping


class ResumeError(ValueError):
    """The run in a checkpoint cannot be continued as things now stand. It is a `ValueError`.

    A source of your own raises it to refuse a saved position:

        def load_state_dict(self, state, *, finished):
            if state["window"] != self.loader.window:
                raise ResumeError(f"{self.name} has another window size. Undo the change.")

    Args:
        *args: The message.
        has_cure: Whether the message already advises `resume_data=False`. If not, the Trainer adds that advice.
    """

    has_cure = False

    def __init__(self, *args: object, has_cure: bool = False) -> None:
        super().__init__(*args)
        self.has_cure = has_cure


class ResumeWarning(UserWarning):
    """A resume is slower or less exact than the contract promises.

    To stop the job instead:

        warnings.filterwarnings("error", category=ResumeWarning)
    """


def warn_resume(message: str) -> None:
    warnings.warn(message, ResumeWarning, stacklevel=2)


def refusal(reason: str) -> ResumeError:
    """The error of an iterator that cannot load a state. `reason` ends with the first cure."""
    cure = "start the data afresh by not loading this state; with a Trainer, pass resume_data=False."
    return ResumeError(f"{reason}, or {cure}", has_cure=True)


def refuse_changes(opening: str, saved: Mapping[str, object], now: Mapping[str, object], data: str | None) -> None:
    """Raises if a setting differs from the saved one, or if `data` describes a change."""
    changed = [name for name in now if name in saved and saved[name] != now[name]]
    changes = [f"{name} was {saved[name]} and is now {now[name]}" for name in changed]
    if data:
        changes.append(f"the data changed: {data}")
    if changes:
        raise refusal(f"{opening} {'; '.join(changes)}. Undo the change")
