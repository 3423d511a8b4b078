import io
import re
import time
import warnings

import pytest
from pytorch_lightning.callbacks import LambdaCallback, RichProgressBar, TQDMProgressBar
from torch.utils.data import DataLoader

from restrike import Trainer
from support import loaders
from support.runs import BARE, Recorder, run


def long_epoch():
    return Recorder(lambda: DataLoader(loaders.Fixed(100), batch_size=2), list)


@pytest.fixture(scope="module")
def after_45_of_50(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    run(long_epoch, folder, hooks=(), max_steps=45).trainer.save_checkpoint(folder / "45.ckpt")
    return folder / "45.ckpt"


@pytest.mark.parametrize(
    ("limits", "total"), [({"max_epochs": 1}, 50), ({"max_epochs": -1, "max_steps": 48}, 48)], ids=["epochs", "steps"]
)
def test_tqdm_starts_at_the_saved_batch_with_an_honest_rate(after_45_of_50, limits, total, tmp_path, capsys):
    def callbacks():
        return [TQDMProgressBar(), LambdaCallback(on_train_batch_start=lambda *args: time.sleep(0.1))]

    capsys.readouterr()
    run(long_epoch, tmp_path, resume=after_45_of_50, hooks=(), callbacks=callbacks, enable_progress_bar=True, **limits)
    frames = re.findall(r"Epoch 0:.*?\| ([1-9]\d*)/(\d+) \[.*?, *([\d.?]+)it/s", capsys.readouterr().out)
    assert sorted({int(done) for done, _, _ in frames}) == list(range(45, total + 1))
    assert {shown for _, shown, _ in frames} == {str(total)}
    # A batch takes at least 0.1 s. Counting the first 45 as just done would show hundreds a second.
    assert all(float(rate) <= 10 for _, _, rate in frames if rate != "?")


def test_rich_starts_at_the_saved_batch_with_an_honest_rate(after_45_of_50, tmp_path):
    bar, frames = RichProgressBar(), []

    def look(*args):
        task = bar.progress.tasks[bar.train_progress_bar_id]
        frames.append((task.completed, task.total, (task.speed or 0) <= 10))
        time.sleep(0.1)

    callbacks = [bar, LambdaCallback(on_train_batch_start=look)]
    run(
        long_epoch,
        tmp_path,
        resume=after_45_of_50,
        hooks=(),
        callbacks=callbacks.copy,
        enable_progress_bar=True,
        max_epochs=1,
    )
    assert frames == [(done, 50, True) for done in range(45, 50)]


def frames_of(kind, folder, capsys, **options):
    """Runs, and gives the text of each training bar that was drawn, with its count and total."""
    screen = io.StringIO()
    bar = kind() if kind is TQDMProgressBar else kind(console_kwargs={"file": screen, "width": 200})

    def draw(*args):  # Rich draws by itself only on a terminal
        if kind is RichProgressBar:
            bar.progress.console.print(bar.progress.get_renderable())

    capsys.readouterr()
    callbacks = [bar, LambdaCallback(on_train_batch_start=draw, on_train_epoch_end=draw)]
    ran = run(Recorder, folder, callbacks=callbacks.copy, enable_progress_bar=True, **options)
    found = re.findall(r"(Epoch \d[^\r\n]*? (\d+)/(\d+) [^\r\n]*)", capsys.readouterr().out + screen.getvalue())
    return ran, [(text, int(done), int(total)) for text, done, total in found]


@pytest.mark.parametrize("kind", [TQDMProgressBar, RichProgressBar])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_under_max_steps_a_bar_shows_only_true_figures_from_any_resume(kind, accumulation, tmp_path, capsys):
    batches = len(loaders.shuffled())
    steps = -(-batches // accumulation) + 2  # the second epoch is cut short
    options = {"max_epochs": -1, "max_steps": steps, "accumulate_grad_batches": accumulation}
    unbroken, frames = frames_of(kind, tmp_path, capsys, hooks=["on_train_batch_end"], **options)
    resumed = [frames_of(kind, tmp_path, capsys, resume=unbroken.saves[n][0], most=0, **options)[1] for n in (2, -2)]
    for drawn in (frames, *resumed):
        assert drawn[-1][1:] == (2 * accumulation, 2 * accumulation)
        assert [text for text, done, total in drawn if done > total or re.search(r"[ /]-\d", text)] == []


@pytest.mark.parametrize("kind", [TQDMProgressBar, RichProgressBar])
@pytest.mark.filterwarnings("ignore::restrike.ResumeWarning")
def test_a_count_is_not_above_its_total_after_a_limit_was_lowered(kind, tmp_path, capsys):
    unbroken = run(Recorder, tmp_path, hooks=["on_train_batch_end"], max_epochs=1)
    _, frames = frames_of(kind, tmp_path, capsys, resume=unbroken.saves[3][0], most=0, limit_train_batches=2)
    assert frames[-1][1:] == (2, 2) and all(done <= total for _, done, total in frames)


def fit(bar, module, *callbacks, **flags):
    flags = {**BARE, "enable_progress_bar": True, "max_epochs": 1, "num_sanity_val_steps": 0, **flags}
    trainer = Trainer(callbacks=[bar, *callbacks], **flags)
    trainer.fit(module)
    return trainer


@pytest.mark.parametrize("kind", [TQDMProgressBar, RichProgressBar])
def test_a_bar_is_redrawn_by_the_clock_and_ends_on_the_last_batch(kind):
    class Counting(kind):
        redraws = 0

        def get_metrics(self, *args):
            self.redraws += 1
            return super().get_metrics(*args)

    def look(*args):
        shown.append(bar.train_progress_bar.n if kind is TQDMProgressBar else bar.train_progress_bar.completed)

    bar, shown, began = Counting(), [], time.monotonic()
    module = Recorder(lambda: DataLoader(loaders.Fixed(400), batch_size=2))
    fit(
        bar,
        module,
        LambdaCallback(on_validation_start=look, on_train_epoch_end=look),
        max_steps=150,
        val_check_interval=99,
    )
    assert shown == [99, 150]
    if kind is TQDMProgressBar or RichProgressBar().refresh_rate > 1:  # an older Rich bar must hear of every batch
        assert bar.redraws <= 5 + 10 * (time.monotonic() - began)


def test_a_bar_with_its_own_hook_or_rate_hears_of_every_batch():
    class Own(TQDMProgressBar):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            heard.append((batch_idx, "loss" in outputs))

    heard, drawn, every_seventh = [], set(), TQDMProgressBar(refresh_rate=7)
    fit(Own(), long_epoch())
    fit(
        every_seventh,
        long_epoch(),
        LambdaCallback(on_train_batch_end=lambda *_: drawn.add(every_seventh.train_progress_bar.n)),
    )
    assert heard == [(number, True) for number in range(50)]
    assert drawn == {*range(0, 50, 7), 50}


def test_a_bar_that_counts_steps_keeps_its_own_total():
    class OverSteps(TQDMProgressBar):
        def on_train_epoch_start(self, trainer, module):
            self.train_progress_bar.total = trainer.max_steps

    bar = OverSteps()
    fit(bar, Recorder(), max_epochs=-1, max_steps=7, accumulate_grad_batches=2)
    assert bar.train_progress_bar.total == 7


class Slow(loaders.Fixed):
    def __getitem__(self, index):
        time.sleep(0.11)
        return super().__getitem__(index)


def shares_shown(capsys):
    return [float(share) for share in re.findall(r"data_wait[=:] ?([\d.]+)", capsys.readouterr().out)]


def test_slow_data_shows_in_the_bar_and_gets_one_hint(capsys):
    slow_validation = LambdaCallback(
        on_validation_start=lambda trainer, _: time.sleep(1.2 * (trainer.current_epoch == 0))
    )
    with pytest.warns(UserWarning, match=r"Training spent \d+% of this epoch waiting for data.*num_workers") as caught:
        trainer = fit(TQDMProgressBar(), Recorder(lambda: DataLoader(Slow(10), 5)), slow_validation, max_epochs=2)
    assert sum("waiting for data" in str(warning.message) for warning in caught) == 1
    assert 0.6 < min(shares_shown(capsys)) <= 1
    assert "data_wait" not in {**trainer.progress_bar_metrics, **trainer.callback_metrics}


@pytest.mark.parametrize("kind", [TQDMProgressBar, RichProgressBar])
def test_a_slow_model_shows_a_low_share_and_gets_no_hint(kind, capsys):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Training spent")
        fit(kind(), Recorder(), LambdaCallback(on_before_backward=lambda *_: time.sleep(0.05)))
    assert shares_shown(capsys)[-1] < 0.3
