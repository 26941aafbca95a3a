import json
import os
import re
import shutil
import subprocess
import sys
from itertools import count, groupby

import onnx
import pytest
from onnx import TensorProto, helper

import visdistill
from visdistill.deploy import stopwatch
from visdistill.errors import UserError

QUICK = {"seconds": 0.01, "threads": 1}


def write_graph(path, shape, element=TensorProto.FLOAT, **metadata):
    """Somebody else's file, with its own names. Its output is as large as its input, in float32."""
    nodes = [
        helper.make_node("Cast", ["x"], ["f"], to=TensorProto.FLOAT),
        helper.make_node("Relu", ["f"], ["y"]),
    ]
    ends = (helper.make_tensor_value_info(*end, shape) for end in (("x", element), ("y", TensorProto.FLOAT)))
    graph = helper.make_graph(nodes, "graph", [next(ends)], [next(ends)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


@pytest.fixture
def no_memory(monkeypatch):
    monkeypatch.setattr(stopwatch, "_fresh_peak", lambda request: None)


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def test_the_command_imports_no_torch_and_turns_telemetry_off(tmp_path):
    file = write_graph(tmp_path / "a.onnx", ["n", 3, "h", "w"])
    code = (
        "import os, sys; from visdistill.cli import main; main(sys.argv[1:]);"
        "assert 'torch' not in sys.modules; assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    )
    flags = "--json", "--size", "20x30", "--batch", 2, "--threads", 1, "--seconds", 0.01
    clean = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    done = python("-c", code, "bench", file, *flags, env=clean)
    assert done.returncode == 0, done.stderr
    [row] = json.loads(done.stdout)
    assert (row["inputs"], row["threads"], row["provider"]) == ({"x": [2, 3, 20, 30]}, 1, stopwatch.CPU)
    assert 0 < row["latency_ms"] <= row["latency_p95_ms"] and row["bytes"] == file.stat().st_size


def test_a_copy_runs_alone_and_measures_each_files_own_memory(tmp_path):
    for name in ("visdistill", "torch", "onnx", "scipy", "psutil"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('The device does not have it.')")
    shutil.copy(stopwatch.__file__, tmp_path)
    write_graph(tmp_path / "large.onnx", [1, 3, 1500, 1500])
    write_graph(tmp_path / "small.onnx", [1, 3, 8, 8])
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    done = python("stopwatch.py", "large.onnx", "small.onnx", "--seconds", 0.01, "--json", **options)
    assert done.returncode == 0, done.stderr
    large, small = rows = json.loads(done.stdout)
    input_and_output = 2 * 4 * 3 * 1500**2
    assert 0 < small["memory_bytes"] < input_and_output < large["memory_bytes"] < 3 * input_and_output
    assert re.search(r"\d  1x3x1500x1500, large.onnx\n", stopwatch.as_text(rows))
    refused = python("stopwatch.py", "none.onnx", **options)
    assert refused.returncode == 1 and refused.stderr.startswith("Error: none.onnx is not a file")


CARD = json.dumps({"input_size": [10, 12], "mean": [1, 2], "std": [3, 4]})


@pytest.mark.parametrize(
    ("shape", "graph", "options", "expected"),
    [
        (["n", 2, "h", "w"], {"visdistill": CARD}, {}, [1, 2, 10, 12]),
        (["n", 2, "h", "w"], {"visdistill": CARD}, {"size": (6, 7), "batch": 3}, [3, 2, 6, 7]),
        ([1, "h", "w", 3], {"element": TensorProto.UINT8}, {"size": "6x7"}, [1, 6, 7, 3]),
        ([None] * 4, {"element": TensorProto.FLOAT16}, {"size": 9}, [1, 3, 9, 9]),
        (["n", 5], {"element": TensorProto.INT64}, {}, [1, 5]),
        ([4, 3, 8, 8], {}, {"size": 8}, [4, 3, 8, 8]),
    ],
)
def test_open_axes_are_filled_in(tmp_path, no_memory, shape, graph, options, expected):
    [row] = visdistill.bench(write_graph(tmp_path / "a.onnx", shape, **graph), **QUICK, **options)
    assert row["inputs"] == {"x": expected}


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        (["n", 3, "h", "w"], {}, "a.onnx: .*Give --size"),
        ([1, 3, 8, 8], {"size": 9}, "Leave out --size"),
        ([1, 3, 8, 8], {"batch": 2}, "Leave out --batch"),
        ([1, 5], {"size": 9}, "Leave out --size"),
        ([1, 3, 8, 8], {"size": "big"}, "height x width"),
        ([1, 3, 8, 8], {"batch": 0}, "--batch is 0"),
        ([1, 3, 8, 8], {"provider": "abacus"}, "--provider abacus .* has .*CPUExecutionProvider"),
    ],
)
def test_mistakes_name_their_remedy(tmp_path, shape, options, message):
    with pytest.raises(UserError, match=message):
        visdistill.bench(write_graph(tmp_path / "a.onnx", shape), **QUICK, **options)


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "a.onnx").write_text("not a graph")
    with pytest.raises(UserError, match=r"a\.onnx does not run"):
        visdistill.bench(tmp_path / "a.onnx")


@pytest.mark.parametrize(
    ("loads", "message"), [(False, "did not load"), (True, "takes none of its operators")]
)
def test_the_cpu_never_stands_in_for_a_provider(tmp_path, monkeypatch, loads, message):
    class OnTheCpu(stopwatch.onnxruntime.InferenceSession):
        def __init__(self, file, options, **_):
            super().__init__(file, options, providers=[stopwatch.CPU])

        def get_providers(self):
            return ["CUDAExecutionProvider"] * loads + [stopwatch.CPU]

    installed = ["CUDAExecutionProvider", stopwatch.CPU]
    monkeypatch.setattr(stopwatch.onnxruntime, "get_available_providers", lambda: installed)
    monkeypatch.setattr(stopwatch.onnxruntime, "InferenceSession", OnTheCpu)
    with pytest.raises(UserError, match=message):
        visdistill.bench(write_graph(tmp_path / "a.onnx", [1, 3, 8, 8]), provider="cuda")


def test_a_provider_that_takes_the_graph_is_accepted(tmp_path, monkeypatch, no_memory):
    monkeypatch.setattr(stopwatch, "CPU", "another")  # So that the real CPU is checked as any provider is.
    [row] = visdistill.bench(write_graph(tmp_path / "a.onnx", [1, 3, 8, 8]), **QUICK)
    assert row["operators_elsewhere"] == 0


def test_a_device_that_slows_down_does_not_decide_which_is_faster(monkeypatch):
    clock, calls, order = [0.0], count(), []

    def taking(seconds):
        def call():
            clock[0] += seconds * (1 + next(calls) / 50)
            order.append(seconds)

        return call

    monkeypatch.setattr(stopwatch.time, "perf_counter", lambda: clock[0])
    slow, fast = stopwatch.time_in_turns([taking(0.0011), taking(0.001)], seconds=10, most_rounds=20)
    assert slow["latency_ms"] / fast["latency_ms"] == pytest.approx(1.1, abs=0.04)
    assert slow["calls"] == fast["calls"] == 100 and len(list(groupby(order))) > 20
