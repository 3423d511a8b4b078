"""`inspect` and `diff` bring a file to the present format first."""

import json
from pathlib import Path

import torch

from restrike.state.migrations import migrate

FORMAT_1 = Path(__file__).parents[1] / "formats/format-1.ckpt"


def test_an_old_file_is_compared_after_migration_and_keeps_its_format_number(restrike):
    checkpoint = torch.load(FORMAT_1, weights_only=True)
    torch.save({**checkpoint, "restrike": migrate(checkpoint["restrike"], str(FORMAT_1))}, "new.ckpt")
    assert restrike("diff", FORMAT_1, "new.ckpt", "--all").status == 0
    old, new = (json.loads(restrike("inspect", path, "--json").out) for path in (FORMAT_1, "new.ckpt"))
    assert old["format"] == 1 < new["format"] and old["sources"] == new["sources"] != []


def test_a_key_that_we_did_not_write_is_shown_and_compared_as_it_is(restrike):
    for number in (0, 1):
        torch.save({"restrike": {"format": 1, "ranks": [number]}}, f"{number}.ckpt")
    assert restrike("inspect", "0.ckpt").status == 0
    assert restrike("diff", "0.ckpt", "1.ckpt").out.startswith("restrike.ranks.0: 0 vs 1\n")
