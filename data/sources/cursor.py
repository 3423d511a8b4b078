"""One source's pass: how much of it the loop has received, and the choice of how to return to that point."""

from typing import Literal, TypedDict

from restrike.data.errors import ResumeError, warn_resume
from restrike.data.fingerprint import Fingerprint
from restrike.data.sources import random_state
from restrike.data.sources.digest import batch_digest
from restrike.data.sources.fast_forward import warn_of_other_batches, with_progress
from restrike.data.sources.protocol import Source, UnusableState

ResumeData = bool | Literal["replay", "quick"]
_SAVED_BY_OLD_VERSION = (
    "the Restrike that saved the checkpoint kept only each rank's own position. Checkpoints that are saved after a "
    "resume on the saved number of ranks allow the change"
)


class Origin(TypedDict):
    """All that is needed to run a pass again from its start."""

    source: object
    epoch: int
    limit: int | None
    start_rng: random_state.RandomState
    fetch_rng: random_state.RandomState | None  # before the first batch
    first_batch: int | None  # its digest


class _PositionEntry(TypedDict):
    kind: str
    supports_resharding: bool
    fingerprint: Fingerprint | None
    epoch: int  # this and `samples` are for `restrike inspect`
    samples: int | None
    taken: int  # batches of the source's pass
    cycled: bool
    state: object  # the source's own


class SourceEntry(_PositionEntry, total=False):
    """Files from before 0.1.3 lack these keys."""

    obstacle: str | None  # why it did not support resharding
    all_ranks: list[object]  # each saved rank's `state`. It is put in during a resume on another number of ranks
    origin: Origin | None  # None once the pass is over
    held_back: bool  # the source had given a batch that is to be trained on again
    looked_ahead: bool
    next_batch: int | None  # the digest of the batch that had been read ahead


class Cursor:
    def __init__(self, source: Source[object]) -> None:
        self.source = source
        self.taken = 0
        self.cycled = False
        self._origin: Origin | None = None
        self._retry: tuple[int, int | None, random_state.RandomState] | None = None
        self._ahead: list[object] = []
        self._ended = self._looked_ahead = False

    def start(self, epoch: int, limit: int | None) -> None:
        self._origin = self._capture_origin(epoch, limit)
        self._start(epoch, limit)

    def has_next(self) -> bool:
        if not self._ahead and not self._ended:
            retry, self._retry = self._retry, None
            before = random_state.capture() if retry else None
            try:
                self._ahead.append(next(self.source))
            except StopIteration:
                if retry is None or before is None:
                    self._ended = True
                    return False
                # The last pass stopped at `len()`, so this StopIteration is that pass's. Start again.
                random_state.restore(retry[2])
                self.source.start(*retry[:2])
                random_state.restore(before)  # other sources may have drawn since the first start
                self.has_next()
            if retry and self._origin:
                self._origin = {**self._origin, "fetch_rng": before, "first_batch": self._digest_ahead()}
        return not self._ended

    def will_have_next(self) -> bool:
        """Reads ahead only if the source does not know."""
        self._looked_ahead = True
        known = None if self._ahead or self._ended else self.source.has_next()
        return self.has_next() if known is None else known

    def take(self) -> object:
        self.taken += 1
        self._looked_ahead = False
        return self._ahead.pop()

    def state_dict(self, taken: int, epoch: int, *, finished: bool) -> SourceEntry:
        source = self.source
        own_epoch, samples = source.progress(taken)
        is_present = taken == self.taken and not finished
        return SourceEntry(
            kind=source.kind,
            supports_resharding=source.supports_resharding,
            obstacle=None if source.supports_resharding else source.resharding_obstacle,
            fingerprint=source.fingerprint(),
            epoch=epoch if own_epoch is None else own_epoch,
            samples=samples,
            taken=taken,
            cycled=self.cycled,
            state=source.state_dict(taken, finished=finished),
            origin=None if finished else self._origin,
            held_back=taken != self.taken,
            looked_ahead=is_present and self._looked_ahead,
            next_batch=self._digest_ahead() if is_present and taken else None,
        )

    def resharded(self, saved: SourceEntry, ranks: int, *, finished: bool) -> SourceEntry:
        """The entry for this rank, from a run on another number of `ranks`."""
        source, reason = self.source, None
        if not source.supports_resharding:
            reason = source.resharding_obstacle
        elif not source.can_reshard_saved(saved["supports_resharding"]):
            reason = f"in the saved run, {saved['obstacle']}" if "obstacle" in saved else _SAVED_BY_OLD_VERSION
        if reason and not finished:
            raise ResumeError(
                f"{source.name} was read by {ranks} rank(s), and cannot be split anew among {source.shard.count} "
                f"inside an epoch: {reason}. On {ranks} rank(s) it resumes."
            )
        if reason or "all_ranks" not in saved:
            return saved
        return {**saved, "state": source.reshard(saved["all_ranks"], finished=finished)}

    def load_state_dict(
        self, saved: SourceEntry, *, finished: bool, how: ResumeData, same_ranks: bool, same_batch_size: bool = True
    ) -> None:
        source, self.cycled = self.source, saved["cycled"]
        self._origin = saved.get("origin")
        if finished or source.fast_forwards:
            self._load(saved, finished=finished)
            return
        loss = source.state_loss(saved["state"])
        if not same_ranks or (source.supports_resharding and not same_batch_size):
            if how == "replay":
                change = "batch size" if same_ranks else "number of ranks"
                raise ResumeError(f'{source.name} has another {change}, which resume_data="replay" does not allow.')
            self._origin = None  # it is that of a pass in other batches
            self._load(saved, finished=False)
            if loss:
                self._warn_of_loss(f"it leaves out {loss}", how, "Under the saved layout it is fast-forwarded instead.")
            return
        if self._origin is not None and (how == "replay" or (loss and how != "quick")):
            self._fast_forward_and_check(saved, None if how == "replay" else f"its own state leaves out {loss}")
            return
        try:
            self._load(saved, finished=False)
        except UnusableState as error:
            if self._origin is None:
                raise
            self._fast_forward_and_check(saved, str(error), offers_quick=False)
            return
        if self.taken != saved["taken"]:
            self._origin = None  # it is that of a pass in other batches
        elif loss:
            self._warn_of_loss(f"it leaves out {loss}", how)
        elif not self._has_saved_next_batch(saved):
            self._recover(saved, how)
        elif how == "replay":
            warn_resume(f"{source.name} cannot be replayed, as the checkpoint does not hold how its epoch began.")

    def close(self) -> None:
        self._ahead = []
        self.source.close()

    def _start(self, epoch: int, limit: int | None) -> None:
        self.taken, self._ahead, self._ended, self._looked_ahead = 0, [], False, False
        self._retry = (epoch, limit, random_state.capture()) if self.source.training else None
        self.source.start(epoch, limit)

    def _capture_origin(self, epoch: int, limit: int | None) -> Origin | None:
        if not self.source.training or self.source.fast_forwards:
            return None
        with random_state.fork_rng():
            source = self.source.origin(self.taken)
        if source is None:
            return None
        rng = random_state.capture()
        return Origin(source=source, epoch=epoch, limit=limit, start_rng=rng, fetch_rng=None, first_batch=None)

    def _digest_ahead(self) -> int | None:
        return batch_digest(self._ahead[0]) if self._ahead and self.source.is_checked else None

    def _load(self, saved: SourceEntry, *, finished: bool) -> None:
        self._ahead, self._ended, self._retry = [], False, None
        self.taken = self.source.load_state_dict(saved["state"], finished=finished)
        self._looked_ahead = saved.get("looked_ahead", False)

    def _has_saved_next_batch(self, saved: SourceEntry) -> bool:
        digest = saved.get("next_batch")
        return digest is None or (self.has_next() and self._digest_ahead() == digest)

    def _recover(self, saved: SourceEntry, how: ResumeData) -> None:
        """The source's own state gave another batch than the saved run had read ahead."""
        cause = "gives another next batch than the saved run had"
        if self._origin is not None and how != "quick":
            if self._fast_forward(saved, f"its own state {cause}"):
                return
            self._load(saved, finished=False)  # it does not repeat itself at all, so its own position is the best
            warn_of_other_batches(self.source.name)
        else:
            self._warn_of_loss(f"it {cause}", how)

    def _warn_of_loss(self, reason: str, how: ResumeData, cure: str | None = None) -> None:
        cure = cure or "The checkpoint does not hold how its epoch began, so it cannot be fast-forwarded instead."
        if self._origin is not None:
            cure = f"Without resume_data={how!r} it resumes exactly, by fast-forward."
        self._origin = None  # the pass is no longer the one that began there
        warn_resume(
            f"{self.source.name} resumes from its own state, and not exactly: {reason}. The rest of this epoch may "
            f"miss or repeat samples. {cure}"
        )

    def _fast_forward_and_check(self, saved: SourceEntry, reason: str | None, *, offers_quick: bool = True) -> None:
        if not self._fast_forward(saved, reason, offers_quick=offers_quick):
            warn_of_other_batches(self.source.name)

    def _fast_forward(self, saved: SourceEntry, reason: str | None, *, offers_quick: bool = True) -> bool:
        """Run the pass again up to the saved batch. Returns whether the batches that can be compared were the same."""
        source, origin, count = self.source, self._origin, saved["taken"]
        assert origin is not None
        if reason and count:
            quick = ' Trainer(resume_data="quick") skips the wait, and is not exact.' if offers_quick else ""
            warn_resume(
                f"{source.name} resumes by fast-forward, because {reason}. {count} batches are loaded again and "
                f"dropped.{quick}"
            )
        with random_state.Stream(origin["start_rng"]):
            source.load_origin(origin["source"])
            random_state.restore(origin["start_rng"])
            self._start(origin["epoch"], origin["limit"])
            random_state.restore(origin["fetch_rng"] or random_state.capture())
            for _ in with_progress(range(count), count, source):
                if not self.has_next():
                    raise ResumeError(f"{source.name} ended after {self.taken} batches, and the saved run had {count}.")
                self.take()
            if saved.get("looked_ahead"):
                self.will_have_next()
            assert self._origin is not None
            is_same = self._has_saved_next_batch(saved) and (
                not count or self._origin["first_batch"] == origin["first_batch"]
            )
        if saved["samples"] not in (None, source.progress(count)[1]):
            raise ResumeError(f'{source.name} has another batch size, which resume_data="replay" does not allow.')
        if not saved["held_back"]:
            source.after_fast_forward(saved["state"])
        return is_same
