import ast
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(("script", "term"), [("own_loop.py", "hint"), ("custom_loss.py", "cosine_gap")])
def test_an_example_runs_and_its_term_falls(script, term, capsys):
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    steps = [ast.literal_eval(line) for line in capsys.readouterr().out.splitlines() if line.startswith("{")]
    assert steps[-1][term] < steps[0][term]
