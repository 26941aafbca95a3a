import csv
import os

import pytest

import visdistill
from tests.safety.conftest import BRIEF
from visdistill.cli import main
from visdistill.data.synthetic import write_demo_data

NAMES = ["<script>alert(1)", "=SUM(A1)", "[red]x\x1b[2J", "$\\frac{$"]


@pytest.mark.skipif(os.name == "nt", reason="these cannot be the names of files")
def test_names_stay_text_in_the_report_the_terminal_and_the_table(tmp_path, capfd):
    data, out = tmp_path / "<img src=x>", tmp_path / "out"
    write_demo_data("classification", data, labelled=8, unlabelled=0, val=8, size=(32, 32))
    for split in ("train", "val"):
        for index, folder in enumerate(sorted((data / split).iterdir())):
            (home := data / split / NAMES[index % 4]).mkdir(exist_ok=True)
            next(folder.iterdir()).rename(home / f"{NAMES[index // 4]}.jpg")
            folder.rmdir()
    main(["check", str(data), "--out", str(tmp_path / "checked")])
    visdistill.train(data, out, model="tiny", **BRIEF)
    page = visdistill.report(out).read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert "<script" not in page and "<img src=x" not in page
    shown = capfd.readouterr().err
    assert "[red]x\\x1b[2J" in shown and "\x1b[2J" not in shown

    visdistill.predict(out, data / "val", tmp_path / "predicted")
    with (tmp_path / "predicted/predictions.csv").open(newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert "'=SUM(A1)/=SUM(A1).jpg" in cells
    assert not any(cell.startswith("=") for cell in cells)
