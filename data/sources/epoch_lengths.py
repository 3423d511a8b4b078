"""Notices that an epoch after a resume is shorter than the run's others, which is how a lost position often shows."""

from restrike.data.errors import warn_resume

_KEPT = 8  # lengths in a checkpoint
_WATCHED = 3  # epochs after a resume


class EpochLengths:
    def __init__(self, name: str) -> None:
        self._name = name
        self.lengths: list[int] = []  # of the latest epochs that ran to their end
        self._epochs_left = 0
        self._short: list[int] = []

    def resume(self, lengths: list[int]) -> None:
        self.lengths, self._short = list(lengths), []
        self._epochs_left = _WATCHED if len(set(lengths)) <= 1 else 0

    def record(self, length: int | None) -> None:
        """None for an epoch that ended before its data did."""
        if length is None:
            self.lengths, self._epochs_left = [], 0
            return
        self.lengths = [*self.lengths, length][-_KEPT:]
        if not self._epochs_left:
            return
        self._epochs_left -= 1
        usual = self.lengths[0]
        self._short += [length] if length < usual else []
        # One earlier epoch does not show that the length is fixed, so a small shortfall waits for a length to recur.
        if self._short and (len(set(self.lengths)) < len(self.lengths) or 2 * length < usual):
            self._epochs_left = 0
            warn_resume(
                f"After the resume, {self._name} ran out after {self._short[0]} batches in an epoch, and earlier "
                f"epochs had {usual}. Unless its data has changed or its length varies by itself, its saved position "
                'is incomplete or is being applied to the wrong epoch. Resume with Trainer(resume_data="replay"), or '
                "mend its load_state_dict()."
            )
