"""The package in this folder adds a reader, a family and a transform. Each use is a process that has it installed."""

import ast
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from cases import assert_same, case
from safetensors.torch import load_file, save_file

import ckptlab

HERE = Path(__file__).parent
MEGATRON = case("megatron-dist-tp2-pp2-tied-distopt")
WHOLE = {"w": torch.arange(15.0).reshape(5, 3), "b": torch.arange(5.0)}


@pytest.fixture
def python(tmp_path):
    """Run Python with the metadata that installing the package leaves, and with a second package if one is given."""

    def install(name, groups):
        (info := tmp_path / "site" / f"{name}-1.0.dist-info").mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        sections = ([f"[{group}]", *map(" = ".join, entries.items())] for group, entries in groups.items())
        (info / "entry_points.txt").write_text("\n".join(line for section in sections for line in section))

    def run(*arguments, other=None, status=0):
        install("ckptlab_example", tomllib.loads((HERE / "pyproject.toml").read_text())["project"]["entry-points"])
        if other:
            install("other", {other[0]: {"other": "other:IT"}})
            (tmp_path / "site/other.py").write_text(other[1])
        path = os.pathsep.join(map(str, [Path(ckptlab.__file__).parents[1], HERE, tmp_path / "site"]))
        command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": path}
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr * bool(status)

    return run


@pytest.fixture
def rows(tmp_path):
    """A checkpoint in the plugin's format, beside a model that ckptlab's own reader would claim."""
    (folder := tmp_path / "rows").mkdir()
    for rank, part in enumerate([slice(0, 3), slice(3, 5)]):
        save_file({name: whole[part].clone() for name, whole in WHOLE.items()}, folder / f"rows-{rank}.safetensors")
    starts, shapes = [dict.fromkeys(WHOLE, start) for start in (0, 3)], {"w": [5, 3], "b": [5]}
    (folder / "rows.json").write_text(json.dumps({"step": 7, "starts": starts, "shapes": shapes}))
    save_file({"other": torch.ones(1)}, folder / "model.safetensors")
    return folder


def test_its_format_is_read_and_its_option_works_in_python(python, rows, tmp_path):
    code = """if True:
        import ckptlab
        ck = ckptlab.open("rows")
        ck.merge("out", transpose="w", progress=False)
        print(ck.format, ck.step, list(ck.ranks["bytes"]), "error" in set(ck.check(deep=True)["severity"]))"""
    assert python("-c", code).strip() == "rows 7 [48, 32] False"
    assert_same(load_file(tmp_path / "out/model.safetensors"), WHOLE | {"w": WHOLE["w"].T})
    assert ckptlab.open(rows).format != "rows"  # this process does not have the plugin


def test_its_option_is_a_flag(python, rows, tmp_path):
    assert "Transpose the matrices" in python("-m", "ckptlab", "merge", "--help")
    python("-m", "ckptlab", "merge", "rows", "out", "--transpose", "w")
    assert_same(load_file(tmp_path / "out/model.safetensors"), WHOLE | {"w": WHOLE["w"].T})


def test_a_lost_file_of_its_format_is_a_finding(python, rows):
    (rows / "rows-1.safetensors").unlink()
    assert "rows-1.safetensors is missing" in python("-m", "ckptlab", "check", "rows", status=1)


@pytest.mark.parametrize(("order", "format"), [(-1, "other"), (1, "rows")])
def test_a_format_says_where_it_goes(python, rows, order, format):
    source = f"""from ckptlab.formats.common.index_builder import Format
IT = Format("anything", lambda folder: True, lambda builder: builder.finish("other"), order={order})"""
    code = "import ckptlab; print(ckptlab.open('rows').format)"
    assert python("-c", code, other=("ckptlab.formats", source)).strip() == format


def test_a_bug_in_a_reader_is_not_called_damage(python, rows):
    source = """from ckptlab.formats.common.index_builder import Format
def read(builder):
    return builder.finnish("other")
IT = Format("rows", lambda folder: "rows.json" in folder.files, read, order=-1)"""
    code = """if True:
        import ckptlab
        print(*ckptlab.check("rows")["code"], *ckptlab.scan(".")["verdict"], *ckptlab.scan(".")["newest_good"])
        ckptlab.open("rows")"""
    said = python("-c", code, other=("ckptlab.formats", source), status=1)
    assert said.startswith("reader-failed unknown False\n")
    assert re.search(r"ReaderError: The reader other failed on \S*rows, at \S*other\.py:3 \(AttributeError", said)


@pytest.mark.parametrize(
    ("group", "source", "complaint"),
    [
        ("formats", "import absent", "other:IT of ckptlab.formats cannot be loaded"),
        ("formats", "IT = print", "other:IT of ckptlab.formats cannot be loaded .*no Format"),
        ("transforms", "from ckptlab_example.transpose import TRANSFORM as IT", "declare the option 'transpose'"),
    ],
)
def test_a_broken_plugin_is_named(python, rows, group, source, complaint):
    said = python("-m", "ckptlab", "merge", "rows", "out", other=(f"ckptlab.{group}", source), status=2)
    assert re.search(complaint, said)
    assert "Traceback" not in said


def test_its_family_is_exported_from_megatron_and_split_by_a_reshape(python, tmp_path):
    code = f"""if True:
        import ckptlab, safetensors.torch
        source = ckptlab.open({str(MEGATRON.path)!r})
        source.merge("default", format="hf", progress=False)
        source.merge("phi3", format="hf", config={{"model_type": "phi3"}}, progress=False)
        ckptlab.open("phi3").merge("again", format="hf", progress=False)
        safetensors.torch.save_file(dict(ckptlab.open("phi3").reshape(tp=2).state_dict(1)), "rank1")"""
    python("-c", code)
    default, config = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("default", "phi3"))
    assert (default["model_type"], config["architectures"]) == ("llama", ["Phi3ForCausalLM"])
    got, rank, live = load_file(tmp_path / "phi3/model.safetensors"), load_file(tmp_path / "rank1"), MEGATRON.weights()
    assert_same(load_file(tmp_path / "again/model.safetensors"), got)
    assert len(got) == 2 + 2 * 6
    for layer in range(2):
        # Megatron holds two queries, a key and a value for each key head, and each has two rows.
        q, k, v = live[f"decoder.layers.{layer}.self_attention.linear_qkv.weight"].view(2, 8, 8).split([4, 2, 2], 1)
        gate, up = live[f"decoder.layers.{layer}.mlp.linear_fc1.weight"].view(2, 2, 3, 8)
        for name, blocks in {"self_attn.qkv_proj": (q, k, v), "mlp.gate_up_proj": (gate, up)}.items():
            key = f"model.layers.{layer}.{name}.weight"
            assert got[key].equal(torch.cat([block.flatten(0, 1) for block in blocks]))
            assert rank[key].equal(torch.cat([block[1] for block in blocks]))


def test_it_imports_only_what_the_manual_offers_and_all_of_that_exists():
    page = (HERE.parents[1] / "docs/extending.md").read_text()
    table = re.findall(r"^\| `(ckptlab\.[\w.]+)` \| (`.*`) \|$", page.partition("## What to import")[2], re.MULTILINE)
    offered = {(module, name) for module, names in table for name in re.findall(r"`(\w+)`", names)}
    for module, name in offered:
        assert hasattr(__import__(module, fromlist=[name]), name)
    nodes = [node for file in HERE.glob("*/*.py") for node in ast.walk(ast.parse(file.read_text()))]
    used = {(node.module, one.name) for node in nodes if isinstance(node, ast.ImportFrom) for one in node.names}
    assert set() < used <= offered


def test_a_package_that_is_shadowed_by_another_copy_registers_nothing(python, tmp_path):
    (old := tmp_path / "old" / "ckptlab_example-0.9.dist-info").mkdir(parents=True)
    (old / "METADATA").write_text("Metadata-Version: 2.1\nName: ckptlab_example\nVersion: 0.9\n")
    (old / "entry_points.txt").write_text("[ckptlab.formats]\ngone = gone:FORMAT")
    script = "import sys; sys.path.append('old'); import ckptlab; print(ckptlab.open(sys.argv[1]).format)"
    assert python("-c", script, MEGATRON.path) == "megatron-dist\n"
