import ast
import re
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from hatchling.build import build_wheel

from tests.models.cards import draft
from visdistill import UserError
from visdistill.models.factory import create_model

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_file_of_the_package_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = [path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert packed == {path.relative_to(ROOT / "src").as_posix() for path in files}
    assert {Path(name).suffix for name in packed} >= {".yaml", ".html", ".css", ".typed"}


def imported_packages():
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes(), feature_version=(3, 11))):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def test_the_dependencies_are_what_is_imported_each_with_a_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {
        line.split(">=")[0] for line in project["dependencies"] + project["optional-dependencies"]["hf"]
    }
    homes = packages_distributions()
    used = {
        re.sub(r"[_.]", "-", homes[name][0].lower())
        for name in set(imported_packages()) - sys.stdlib_module_names - {"visdistill"}
    }
    # torch.onnx.export imports onnxscript without requiring it.
    assert declared == used | {"onnxscript"}


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"pip install 'visdistill\[hf\]'"):
        create_model("hf:any/model", draft())
