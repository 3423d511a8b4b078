"""Keeps ModelCheckpoint's best scores when a run goes on in another folder. Lightning forgets them."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from restrike.checkpoints.discovery import store_of
from restrike.checkpoints.store import Checkpoint
from restrike.compat.callbacks import ModelCheckpoint, callbacks_of
from restrike.compat.lightning import pl, rank_zero_info
from restrike.compat.overrides import overriding
from restrike.durable import full_name, is_inside


@contextmanager
def following_moved_files(trainer: pl.Trainer, path: str, callback_states: Checkpoint) -> Iterator[None]:
    """Inside, a saver whose folder has changed loads its state with each file's present path. Every rank enters it."""
    with ExitStack() as stack:
        for saver in callbacks_of(trainer, ModelCheckpoint):
            state = callback_states.get(saver.state_key)
            if not state or state.get("dirpath") in (None, saver.dirpath):
                continue
            places = trainer.strategy.broadcast(_places(trainer, saver, state, path) if trainer.is_global_zero else {})
            if best := places.get(state["best_model_path"]):
                stack.enter_context(overriding(saver, load_state_dict=partial(_load, saver, places)))
                if saver.monitor and not is_inside(best, str(saver.dirpath)):
                    rank_zero_info(f"The best checkpoint so far stays at {best}. Better ones go to {saver.dirpath}.")
        yield


def _places(trainer: pl.Trainer, saver: ModelCheckpoint, state: Checkpoint, resumed: str) -> dict[str, str]:
    """Where each of the saver's files is now. Those that are gone are left out."""
    old, new, places = str(state["dirpath"]), str(saver.dirpath), {}
    # If the file that is resumed has left the old folder, the others may have come with it.
    moved_to = None if is_inside(resumed, old) else new if is_inside(resumed, new) else os.path.dirname(resumed)
    for path in filter(None, {*state.get("best_k_models", ()), state["best_model_path"]}):
        options = [path]
        if moved_to is not None and is_inside(path, old):
            options.insert(0, os.path.join(moved_to, full_name(path)[len(full_name(old)) + 1 :]))
        if place := next(filter(store_of(trainer).holds, options), None):
            places[path] = place
    return places


def _load(
    saver: ModelCheckpoint, places: dict[str, str], load: Callable[[Checkpoint], None], state: Checkpoint
) -> None:
    if state["dirpath"] == saver.dirpath or state["best_model_path"] not in places:
        return load(state)
    scores = {places[path]: score for path, score in state.get("best_k_models", {}).items() if path in places}
    moved = {"dirpath": saver.dirpath, "best_k_models": scores, "last_model_path": "", "kth_best_model_path": ""}
    if len(scores) >= saver.save_top_k and scores and state.get("kth_best_model_path"):
        kth = (max if saver.mode == "min" else min)(scores, key=scores.__getitem__)
        moved |= {"kth_best_model_path": kth, "kth_value": scores[kth]}
    load({**state, **moved, "best_model_path": places[state["best_model_path"]]})
