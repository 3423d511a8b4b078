"""The example that fine-tunes a language model, on a tiny model: a killed run ends as the unbroken one does."""

import os
import random
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from restrike.checkpoints.files import FileStore
from support import killer
from support.isolation import run_isolated
from support.ranks import on_ranks

# Each worker that Ray starts imports torch anew.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers"),
]
EXAMPLE = Path(__file__).parents[2] / "examples/language_model.py"
WORDS = ["<end>", *"abcdefghijklmn"]
KILLED_AT, SAVED_AT = 11, 9  # inside the second of three epochs


def write_inputs(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder / "model")
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), attention_dropout=0.2, tie_word_embeddings=True, **sizes)
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    rng = random.Random(0)
    for number in range(3):
        starts = [rng.randrange(1, 8) for _ in range(26)]
        lines = [" ".join(WORDS[start : start + rng.randrange(8)]) for start in starts]
        (folder / f"{number}.txt").write_text("\n".join(lines))


def arguments(inputs, out):
    sizes = "--ranks 2 --steps 16 --save-every 3 --batch-size 2 --accumulate 2 --length 6 --lr 0.03"
    return [*map(str, [*sorted(inputs.glob("*.txt")), "--model", inputs / "model", "--out", out]), *sizes.split()]


def run_example(given, variables):
    os.environ.update(variables, HF_DATASETS_CACHE=str(Path(given[0]).parent / "cache"))
    sys.path += variables.get("PYTHONPATH", "").split(os.pathsep)
    runpy.run_path(str(EXAMPLE))["main"](given)


def outcome(out):
    final = FileStore().load_checkpoint(out / "final.ckpt")
    (log,) = out.glob("logs/*/metrics.csv")
    return {name: weights.tolist() for name, weights in final["state_dict"].items()}, log.read_text().splitlines()


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("inputs"))
    return folder


@pytest.fixture(scope="module")
def unbroken(inputs):
    on_ranks(2, lambda: run_example(arguments(inputs, inputs / "out"), {}))
    weights, log = outcome(inputs / "out")
    epochs, losses = zip(*((row.split(",")[0], float(row.split(",")[1])) for row in log[1:]), strict=True)
    assert epochs[SAVED_AT - 1] == epochs[KILLED_AT] == "1" and epochs[-1] == "2"
    assert losses[-1] < 0.8 * losses[0]
    return weights, log


def test_it_resumes_exactly_with_fsdp(inputs, unbroken, tmp_path):
    given, variables = arguments(inputs, tmp_path), killer.install(tmp_path, KILLED_AT)
    with pytest.raises(EOFError):  # the killed rank gives no answer
        on_ranks(2, lambda: run_example(given, variables))
    on_ranks(2, lambda: run_example(given, variables))
    assert (tmp_path / "starts").read_text().split() == ["0", str(SAVED_AT)]
    assert outcome(tmp_path) == unbroken


@pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")
def test_it_resumes_exactly_under_ray(inputs, unbroken, tmp_path):
    run_isolated(EXAMPLE, *arguments(inputs, tmp_path), "--ray", **killer.install(tmp_path, KILLED_AT))
    assert (tmp_path / "starts").read_text().split() == ["0", str(SAVED_AT)]
    assert outcome(tmp_path) == unbroken
