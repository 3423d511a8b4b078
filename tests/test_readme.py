import re
from pathlib import Path

import pytest


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_the_first_example_runs_and_then_resumes():
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    first, second = {"__name__": __name__}, {"__name__": __name__}
    exec(example, first)
    exec(example, second)
    assert first["trainer"].ckpt_path is None and second["trainer"].ckpt_path.endswith("step=350.ckpt")
    weights = [run["trainer"].model.net[0].weight.tolist() for run in (first, second)]
    assert weights[0] == weights[1]
