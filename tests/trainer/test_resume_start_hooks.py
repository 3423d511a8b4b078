"""Start hooks that run a loop or save. A resume calls them again, while it restores its own state."""

from pytorch_lightning.callbacks import LearningRateFinder

from restrike import Callback
from support.runs import Recorder, run


class ValidatesFirst(Callback):
    def on_train_start(self, trainer, module):
        trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.run()
        trainer.training = True


def test_a_validation_in_a_start_hook_leaves_the_saved_one_finished(tmp_path):
    options = {"callbacks": lambda: [ValidatesFirst()], "hooks": ["on_validation_end"]}
    unbroken = run(Recorder, tmp_path / "a", **options)
    resumed = run(Recorder, tmp_path / "b", resume=unbroken.saves[1][0], most=0, **options)
    assert resumed.ending == unbroken.ending and len(resumed.saves) == 2


def test_a_finder_in_a_start_hook_lets_the_resume_train_on(tmp_path):
    class Finds(LearningRateFinder):
        searched = False

        def on_fit_start(self, trainer, module):
            pass

        def on_train_start(self, trainer, module):
            if not self.searched:
                self.searched, module.lr = True, 0.05
                self.lr_find(trainer, module)

    path = run(Recorder, tmp_path / "a", most=1, max_epochs=1).saves[0][0]
    resumed = run(Recorder, tmp_path / "b", resume=path, hooks=[], callbacks=lambda: [Finds(num_training_steps=12)])
    assert resumed.trainer.current_epoch == 2


def test_a_rate_that_a_start_hook_sets_and_saves_is_kept_after_an_epoch_that_ended_early(tmp_path):
    class SetsRate(Recorder):
        def on_train_start(self):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.001
            self.trainer.save_checkpoint("changed.ckpt")

    run(Recorder, tmp_path, most=0, max_steps=2).trainer.save_checkpoint("short.ckpt")
    changed = run(SetsRate, tmp_path, resume="short.ckpt", most=0)
    resumed = run(Recorder, tmp_path, resume="changed.ckpt", most=0)
    assert resumed.trace[0][-1] == changed.trace[0][-1] == [0.001]
