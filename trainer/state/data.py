"""The position of the training and validation loaders."""

from collections.abc import Iterator
from typing import Literal, TypedDict

from restrike.compat import ranks
from restrike.data.errors import ResumeError, warn_resume
from restrike.data.sources.cursor import ResumeData
from restrike.data.sources.fetcher import FetcherState, with_all_ranks
from restrike.state.component import Component
from restrike.state.fit_state import Loaders, Stage
from restrike.state.schema import LoaderRequest

_CURE = "To keep the model, the optimizer and the step, and start the data afresh, pass Trainer(resume_data=False)."


class LoadersState(TypedDict):
    request: LoaderRequest
    fetcher: FetcherState
    # Only in a file of 0.1.0: when this version draws the loaders' random numbers in another order than that did.
    draws_differ: Literal["always", "without a length"] | None


class TrainData(Component[LoadersState | None]):
    def state_dict(self) -> LoadersState | None:
        return _state_of(self.fit.loaders, held_back=int(self.fit.repeats_batch))

    def load_state_dict(self, state: LoadersState | None) -> None:
        fit, checkpoint = self.fit, self.fit.checkpoint
        assert checkpoint is not None and fit.loaders is not None
        fetcher = fit.loaders.fetcher
        if not checkpoint.resume_data:
            fetcher.done = True
        if not checkpoint.resume_data or state is None:
            return
        finished = fit.stage is Stage.EPOCH_START or not has_data_left(fit.stage, state)
        ends_pass = fit.stage not in (Stage.BETWEEN_EPOCHS, Stage.EPOCH_START, Stage.EPOCH_END)
        error = None
        try:
            fetcher.load_state_dict(
                state["fetcher"], finished=finished, how=checkpoint.resume_data, ends_pass=ends_pass
            )
        except ResumeError as raised:
            error = raised
        if state["fetcher"]["ranks"] != self.trainer.world_size:  # a sampler may give another order on some ranks only
            error = next(filter(None, ranks.gather(self.trainer, error)), None)
        if error is not None:
            # Loaders that are reloaded each epoch may already be the next epoch's, and are then not an error.
            if not (finished and self.trainer.reload_dataloaders_every_n_epochs):  # type: ignore[attr-defined]
                reason = str(error)[:1].upper() + str(error)[1:] + ("" if error.has_cure else f" {_CURE}")
                raise ResumeError(f"Cannot resume from {checkpoint.path}. {reason}") from None
            fetcher.done = True
        if state["draws_differ"] == "always" or (state["draws_differ"] and fetcher.length is None):
            warn_resume(
                f"{checkpoint.path} was saved by Restrike 0.1.0, which read these loaders in another way. If they draw "
                "random numbers, the run may not go on bit for bit. For that, finish it with 0.1.0."
            )
        if not finished and (shift := fetcher.fetched - state["fetcher"]["fetched"]):  # the batch size has changed
            fit.facade.renumber_batches(shift)
            fit.facade.keeps_gradients = fit.has_saved_gradients

    def reshard(self, states: list[LoadersState | None]) -> LoadersState | None:
        if (state := super().reshard(states)) is None:
            return None
        return {**state, "fetcher": with_all_ranks(state["fetcher"], [one["fetcher"] for one in states if one])}

    @classmethod
    def describe(cls, state: LoadersState | None) -> dict[str, object]:
        return {"sources": list(_sources("train", state))}


class ValidationData(Component[LoadersState | None]):
    """Each pass starts from the first sample, so this is only what decides the randomness of later passes."""

    incidental = r"\.fetcher\.done"  # a resume sets it, also if no validation has run yet

    def state_dict(self) -> LoadersState | None:
        return _state_of(self.fit.validation.loaders)

    def load_state_dict(self, state: LoadersState | None) -> None:
        assert self.fit.checkpoint is not None
        loaders = self.fit.validation.loaders
        if self.fit.checkpoint.resume_data and state is not None and loaders is not None:
            try:
                loaders.fetcher.load_state_dict(state["fetcher"], finished=True)
            except ResumeError as error:
                warn_resume(f"Validation will differ from the saved run's. {error}")

    @classmethod
    def describe(cls, state: LoadersState | None) -> dict[str, object]:
        # A data module with no validation gives an empty list, which is a source with no size and no batches.
        sources = _sources("val", state)
        return {
            "sources": [one for one in sources if one["size"] is not None or (state and state["fetcher"]["fetched"])]
        }


def check_resume_data(value: object) -> ResumeData:
    if value in (True, False):  # also 0 and 1, and NumPy's
        return bool(value)
    if value == "replay" or value == "quick":
        return value
    raise ValueError(
        f'Trainer got resume_data={value!r}. Pass True to resume the data exactly, "replay" to fast-forward every '
        'loader, "quick" to use a loader\'s own state also where that is not exact, or False to start the data afresh.'
    )


def has_data_left(stage: Stage, state: LoadersState | None) -> bool:
    """Whether the saved epoch has begun, and has batches that were not trained on."""
    if stage in (Stage.BETWEEN_EPOCHS, Stage.EPOCH_END):
        return False
    return stage is Stage.EPOCH_START or (state is not None and not state["fetcher"]["done"])


def _state_of(loaders: Loaders | None, held_back: int = 0) -> LoadersState | None:
    if loaders is None:
        return None
    return LoadersState(request=loaders.request, fetcher=loaders.fetcher.state_dict(held_back), draws_differ=None)


def _sources(split: str, state: LoadersState | None) -> Iterator[dict[str, object]]:
    for number, source in enumerate(state["fetcher"]["sources"] if state else []):
        about = {"split": split, "number": number, "kind": source["kind"], "epoch": source["epoch"]}
        known_by = source["fingerprint"] or {}
        size = known_by.get("num_samples", known_by.get("samples"))  # A reader with weights sets its epoch's length.
        yield {**about, "batches": source["taken"], "samples": source["samples"], "size": size}
