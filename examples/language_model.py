"""Fine-tunes a Hugging Face language model on a stream of your text files, with its weights sharded over the ranks.

Kill it at any moment and start it again: it ends with the same weights, bit for bit. It needs `transformers` and
`datasets`, and for --ray the `ray` extra.

python examples/language_model.py texts/*.txt --ranks 2
python examples/language_model.py texts/*.txt --ranks 2 --ray
"""

import argparse
import os
from functools import partial

import datasets
import torch
import transformers
from datasets.distributed import split_dataset_by_node
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader

from restrike import LightningModule, Trainer, seed_everything


def pack(tokenizer: transformers.PreTrainedTokenizerBase, length: int, lines: dict[str, list[str]]) -> dict[str, list]:
    """Joins the lines' tokens, and cuts them into rows of one length. The few that fill no row are left out."""
    documents = tokenizer(lines["text"], add_special_tokens=False, verbose=False)["input_ids"]
    tokens = [token for document in documents if document for token in (*document, tokenizer.eos_token_id)]
    return {"input_ids": [tokens[begin : begin + length] for begin in range(0, len(tokens) - length + 1, length)]}


class LanguageModel(LightningModule):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self.options = options
        self.net = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()

    def train_dataloader(self) -> DataLoader:
        options, tokenizer = self.options, transformers.AutoTokenizer.from_pretrained(self.options.model)
        lines = datasets.IterableDataset.from_text(options.files).shuffle(seed=0, buffer_size=10_000)
        lines = split_dataset_by_node(lines, self.global_rank, self.trainer.world_size)
        rows = lines.map(partial(pack, tokenizer, options.length), batched=True, remove_columns="text")
        return DataLoader(rows.with_format("torch"), options.batch_size, drop_last=True)

    def on_train_epoch_start(self) -> None:
        self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)  # another order in each epoch

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.net(batch["input_ids"], labels=batch["input_ids"], use_cache=False).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> dict[str, object]:
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.options.lr)
        schedule = transformers.get_cosine_schedule_with_warmup(optimizer, self.options.steps // 20, self.options.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def train(options: argparse.Namespace, **flags: object) -> None:
    seed_everything(0)
    trainer = Trainer(
        max_steps=options.steps,
        accumulate_grad_batches=options.accumulate,
        gradient_clip_val=1.0,
        deterministic=True,
        logger=CSVLogger(options.out, "logs"),
        log_every_n_steps=1,
        **flags,
    )
    trainer.fit(LanguageModel(options), ckpt_path="auto")
    trainer.save_checkpoint(final := os.path.join(options.out, "final.ckpt"))
    trainer.print(f"Done. For one ordinary file, run: restrike export {final} model.ckpt")


def train_under_ray(options: argparse.Namespace) -> None:
    from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from restrike.ray import RayCheckpoint, RayFSDPPlugin

    def work() -> None:
        train(options, strategy=RayFSDPPlugin(), callbacks=[RayCheckpoint(every_n_train_steps=options.save_every)])

    run = RunConfig(
        name="ray",  # a run of this name in `storage_path` is taken up again
        storage_path=options.out,
        failure_config=FailureConfig(max_failures=3),
        checkpoint_config=CheckpointConfig(num_to_keep=2),
    )
    scaling = ScalingConfig(num_workers=options.ranks, use_gpu=torch.cuda.is_available())
    TorchTrainer(work, scaling_config=scaling, run_config=run).fit()


def model_name(text: str) -> str:
    return os.path.abspath(text) if os.path.isdir(text) else text


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    # Whole paths, since Ray's workers have another working directory.
    parser.add_argument("files", nargs="+", type=os.path.abspath, help="text files with a document on each line")
    parser.add_argument("--model", type=model_name, default="HuggingFaceTB/SmolLM2-135M", help="a name, or a folder")
    parser.add_argument("--out", type=os.path.abspath, default="runs/language-model", help="for checkpoints and logs")
    parser.add_argument("--ranks", type=int, default=max(torch.cuda.device_count(), 1))
    parser.add_argument("--ray", action="store_true", help="run the ranks as workers of Ray Train")
    parser.add_argument("--steps", type=int, default=1000, help="optimizer steps")
    parser.add_argument("--save-every", type=int, default=100, help="optimizer steps")
    parser.add_argument("--batch-size", type=int, default=4, help="rows for each rank")
    parser.add_argument("--accumulate", type=int, default=4, help="batches in a step")
    parser.add_argument("--length", type=int, default=512, help="tokens in a row")
    parser.add_argument("--lr", type=float, default=5e-5)
    options = parser.parse_args(arguments)
    if missing := [file for file in options.files if not os.path.isfile(file)]:
        parser.error(f"{missing[0]} is not a file. Name text files, as in texts/*.txt.")

    if options.ray:
        train_under_ray(options)
    else:
        saver = ModelCheckpoint(os.path.join(options.out, "checkpoints"), every_n_train_steps=options.save_every)
        train(options, strategy="fsdp2", devices=options.ranks, callbacks=[saver])


if __name__ == "__main__":
    main()
