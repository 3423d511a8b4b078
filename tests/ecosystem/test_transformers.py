"""A tiny BERT with LoRA adapters. The masking collator makes its generator on first use."""

import multiprocessing
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from support.hidden import EACH_BATCH, Fits
from support.new_process import assert_resumes_in_new_process
from support.streams import across_layouts

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.slow

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijk"]


def loader(workers):
    multiprocessing.current_process().name = "MainProcess"  # as in a script; the collator takes any other for a worker
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})
    rows = [tokenizer(" ".join(WORDS[5 + number % 4 :])) for number in range(12)]
    masking = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=3)
    return DataLoader(rows, 4, shuffle=True, collate_fn=masking, num_workers=workers)


def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(WORDS), **sizes))
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.2, target_modules=["query", "value"]))


class Masked(Fits):
    def __init__(self, workers):
        super().__init__(partial(loader, workers), bert, lambda net, batch: net(**batch).loss)

    def on_train_batch_start(self, batch, batch_idx):
        self.trace.append(batch["input_ids"].tolist())

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, 6)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@pytest.mark.parametrize("workers", [0, 2])
def test_it_resumes(workers, tmp_path):
    trace = assert_resumes_in_new_process(partial(Masked, workers), tmp_path, saves=[4], **EACH_BATCH)
    assert all((torch.tensor(ids) == WORDS.index("[MASK]")).any() for ids in trace[::2])


def test_a_length_grouped_sampler_takes_other_ranks_while_its_own_batch_size_stays(tmp_path):
    from transformers.trainer_pt_utils import LengthGroupedSampler

    def grouped(rows, group=6):
        return DataLoader(range(72), rows, sampler=LengthGroupedSampler(group, lengths=[7 * n % 13 for n in range(72)]))

    unbroken = across_layouts(grouped, tmp_path / "unbroken", [(2, 3, None)])
    assert across_layouts(grouped, tmp_path / "resumed", [(2, 3, 1), (1, 6, None)]) == unbroken
    # It sorts groups of 18 samples for a batch size of 3, and of 16 for one of 4.
    with pytest.raises(AssertionError, match=r"ResumeError.*another order.*depends on the batch size"):
        across_layouts(lambda rows: grouped(rows, rows), tmp_path / "refused", [(1, 3, 1), (1, 4, None)])
