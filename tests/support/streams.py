"""Trains on many streams in three processes: unbroken, resumed, and resumed a second time."""

import atexit
import gc
import logging
import multiprocessing
import os
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import pytorch_lightning as pl
import torch

from restrike import LightningModule, ResumeWarning, Trainer, seed_everything
from support.ranks import ddp, on_ranks
from support.runs import NOTED, QUIET, Saver, assert_self_check_matched, noting, scramble

FAST_FORWARD = "resumes by fast-forward"


@dataclass(frozen=True)
class Case:
    """`make(folder)` gives the loader. Its batches are numbers, or dicts with numbers under "id"."""

    make: Callable
    says: str | tuple | None = None  # each text is in some ResumeWarning, and each ResumeWarning has one of them
    flags: dict = field(default_factory=dict)
    set_epoch: Callable | None = None  # called with the loader and the epoch, at the start of each epoch
    like_stock: bool = True  # whether stock Lightning gives the same batches
    exact: bool = True


class Reader(LightningModule):
    def __init__(self, case, data):
        super().__init__()
        self.case, self.data, self.trace = case, data, []
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(0.5), torch.nn.Linear(4, 1))

    def train_dataloader(self):
        self.loader = self.case.make(self.data)
        return self.loader

    def on_train_epoch_start(self):
        if self.case.set_epoch:
            self.case.set_epoch(self.loader, self.current_epoch)

    def training_step(self, batch, batch_idx):
        ids = torch.as_tensor(batch["id"] if isinstance(batch, dict) else batch).flatten()
        loss = self.net(ids.float().sin()[:, None]).pow(2).mean()
        self.trace.append((self.current_epoch, ids.tolist(), loss.item()))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@dataclass
class Fit:
    trace: list
    saves: list
    warnings: list


class FirstEpochsSaver(Saver):
    """A save in the last epoch would have no later epoch to check."""

    def save(self, trainer, *args):
        if trainer.current_epoch < 2:
            super().save(trainer, *args)


def fit(case, data, folder, *, resume=None, trainer=Trainer, saves=True, **flags):
    seed_everything(7) if resume in (None, NOTED) else scramble()
    module = Reader(case, data)
    saver = FirstEpochsSaver(folder, ("on_train_batch_end", "on_train_epoch_end") if saves else ())
    flags = {**QUIET, "max_epochs": 3, "logger": False, **case.flags, **flags}
    if trainer is not Trainer:
        flags.pop("resume_data", None)
    with warnings.catch_warnings(record=True) as caught, noting(folder, resume) as (ckpt_path, lines):
        warnings.simplefilter("always", ResumeWarning)
        trainer(callbacks=[saver], default_root_dir=folder, **flags).fit(module, ckpt_path=ckpt_path)
    if case.exact and resume not in (None, NOTED) and flags.get("resume_data") != "quick":
        assert_self_check_matched(resume, lines)
    return Fit(module.trace, saver.saves, [str(one.message) for one in caught if one.category is ResumeWarning])


def assert_streams_resume(cases, data, folder, *, ranks=1):
    """Resumes each case inside its first and second epoch and at the end of the second, and then once more."""
    if ranks > 1:
        return _assert_resume(cases, data, folder, ranks)

    def work():
        _assert_resume(cases, data, folder, ranks)

    work.__module__ = _module_of(cases)
    on_ranks(1, work)  # imports the library once, and then only forks


def _assert_resume(cases, data, folder, ranks):
    flags = ddp(ranks)

    def unbroken(name, case):
        ours = fit(case, data, folder / name / "unbroken", resume=NOTED if case.exact else None, **flags)
        assert ours.trace and not ours.warnings, ours.warnings
        if case.like_stock and ranks == 1:
            stock = fit(case, data, folder / name / "stock", trainer=pl.Trainer, saves=False, max_epochs=2)
            batches = [step[:2] for step in ours.trace if step[0] < 2]
            assert batches == [step[:2] for step in stock.trace], "stock Lightning differs"
        assert "restrike" in torch.load(ours.saves[1][0], weights_only=True)
        return ours, _stops(ours)

    def resumed(name, case):
        whole, stops = first[name][torch_rank()]
        said, later = [], []
        for path, done in stops:
            rest = fit(case, data, folder / name / f"from {path.stem}", resume=path, saves=not later, **flags)
            assert not case.exact or rest.trace == whole.trace[done:], (path.stem, rest.trace, whole.trace[done:])
            said += [one for one in rest.warnings if not _names_a_shorter_epoch(one, whole)]
            later = later or [(again, done + more) for again, more in rest.saves]
        assert bool(said) == bool(case.says) and all(any(map(one.count, _texts(case))) for one in said), said
        assert all(any(text in one for one in said) for text in _texts(case)), said
        # In the epoch that was resumed, and early in the next.
        next_epoch = next(number for number, (_, done) in enumerate(later) if whole.trace[done - 1][0] == 1)
        return [later[0], later[next_epoch]] if case.exact else []

    def resumed_twice(name, case):
        whole, _ = first[name][torch_rank()]
        for path, done in second[name][torch_rank()]:
            rest = fit(case, data, folder / name / "twice", resume=path, saves=False, **flags)
            assert rest.trace == whole.trace[done:], (path.stem, rest.trace, whole.trace[done:])

    first, failures = _for_each(cases, unbroken, ranks)
    second, more = _for_each({name: cases[name] for name in first}, resumed, ranks)
    _, last = _for_each({name: cases[name] for name in second}, resumed_twice, ranks)
    assert not (failures := [*failures, *more, *last]), "\n\n".join(failures)


def torch_rank():
    return int(os.environ["LOCAL_RANK"])


def _names_a_shorter_epoch(warning, whole):
    """Whether the warning is of an epoch that is shorter than the first in the unbroken run too."""
    first, *later = Counter(step[0] for step in whole.trace).values()
    return any(f"ran out after {length} batches" in warning for length in later if length < first)


def _texts(case):
    return [case.says] if isinstance(case.says, str) else list(case.says or ())


def _stops(run):
    """Saves after the first batch, after each of the second epoch's last two batches, and after that epoch."""
    return [run.saves[0], *run.saves[-3:]]


def _module_of(cases):
    """The test's module, whose classes have to travel by value."""
    return next(iter(cases.values())).make.__module__


def _in_fork(work):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=lambda: sender.send(work()))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    finally:
        process.kill()
        process.join()


def _for_each(cases, work, ranks):
    """In new processes. Returns each case's results by rank, and the failures."""

    def all_cases():
        logging.disable(logging.INFO)
        gc.freeze()  # litdata collects garbage before it starts workers, which takes half a second each time
        atexit._clear()  # the parent's
        results, failures = {}, []
        for name, case in cases.items():
            try:
                results[name] = work(name, case)
            except Exception:
                if ranks > 1:  # the other ranks would wait
                    raise
                failures.append(f"{name}, {work.__name__}: {traceback.format_exc(-4)}")
        atexit._run_exitfuncs()  # a fork skips them, and Mosaic would leave its shared memory behind
        return results, failures

    if not cases:
        return {}, []
    all_cases.__module__ = _module_of(cases)
    outcomes = on_ranks(ranks, all_cases) if ranks > 1 else [_in_fork(all_cases)]
    return {name: [results[name] for results, _ in outcomes] for name in outcomes[0][0]}, outcomes[0][1]


def across_layouts(make, folder, plan, **flags):
    """Each epoch's steps, as the sorted samples of all ranks, in a run that is stopped and resumed as `plan` says.

    Each entry of `plan` has the ranks, the batch size for `make`, and the number of the save from which the next one
    goes on. Also gives the warnings.
    """
    epochs, said, path = [[], []], [], None
    for number, (ranks, batch_size, save) in enumerate(plan):

        def work(ranks=ranks, batch_size=batch_size, path=path, own=folder / str(number)):
            os.environ.update(RANK=os.environ["LOCAL_RANK"], LOCAL_WORLD_SIZE=str(ranks))  # as torchrun sets them
            gc.freeze()
            atexit._clear()
            try:
                case = Case(lambda _: make(batch_size), exact=False)
                return fit(case, None, own, resume=path, max_epochs=2, **ddp(ranks), **flags)
            finally:
                atexit._run_exitfuncs()

        work.__module__ = make.__module__
        fits = on_ranks(ranks, work)
        path, done = (None, None) if save is None else fits[0].saves[save]
        for step in zip(*(one.trace[:done] for one in fits), strict=True):
            epochs[step[0][0]].append(sorted(index for _, ids, _ in step for index in ids))
        said += fits[0].warnings
    return epochs, said
