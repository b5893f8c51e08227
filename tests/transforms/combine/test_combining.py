"""Combining checkpoints as they come: in other layouts and namings, tied, quantised, adapted, and not fitting."""

import json
from pathlib import Path

import pytest
import torch
from cases import assert_same, case
from safetensors.torch import load_file, save_file

import ckptlab
from ckptlab import CkptlabError, CkptlabWarning, bundled
from ckptlab.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

QUIET = {"progress": False, "sync": False, "overwrite": True}
TIES = {"method": "ties", "density": 0.4}
DARE = {"method": "dare_ties", "density": 0.4, "seed": 3}
VALUES = {"a": [5.0, 2.0], "b": [0.0, 4.0], "base": [1.0, 1.0]}
MEGATRON = case("megatron-dist-tp2-pp2-tied-distopt")  # its vocabulary of 19 is padded to 24


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(folder):
    return {name: one.clone() for name, one in load_file(Path(folder, "model.safetensors")).items()}


def combined(models, **options):
    return read(ckptlab.combine(models, "out", **QUIET | options).path)


def saved(folder, state, config=None):
    Path(folder).mkdir(exist_ok=True)
    save_file(state, f"{folder}/model.safetensors")
    if config:
        Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def tuned(source, folder, **changes):
    torch.manual_seed(len(folder))
    state = {name: one + torch.randn_like(one) / 50 for name, one in read(source).items()}
    return saved(folder, state, json.loads(Path(source, "config.json").read_text()) | changes)


@pytest.fixture
def export():
    return MEGATRON.open().merge("export", format="hf", trim_vocab=True, **QUIET).path


@pytest.mark.parametrize("settings", [TIES, DARE], ids=["ties", "dare"])
@pytest.mark.parametrize("options", [{}, {"format": "hf"}, {"like": "export"}], ids=["plain", "hf", "like"])
def test_megatrons_shards_combine_as_their_export_does(export, settings, options):
    base, other = tuned(export, "base"), tuned(export, "other")
    want = combined([export, other], base=base, **settings, **options)
    assert_same(combined([MEGATRON.open(), other], base=base, **settings, **options), want)
    assert not options or json.loads(Path("out/config.json").read_text())["vocab_size"] == 19


def test_an_export_measures_each_projection_apart_though_every_model_fuses_them(export):
    base = tuned(export, "base")
    ckptlab.open(base).reshape(format="megatron-dist").write("imported", **QUIET)
    got = combined([MEGATRON.open()], base="imported", format="hf", trim_vocab=19, **TIES)
    assert_same(got, combined([export], base=base, format="hf", **TIES))


def test_a_run_without_a_config_borrows_the_bases():
    run = ckptlab.open(bundled.samples()["hf-sharded"])
    bare = saved("bare", {name: one * 2 for name, one in run.state_dict().items()})
    combined([bare], base=run, format="hf", **TIES)
    assert json.loads(Path("out/config.json").read_text())["model_type"] == run.metadata["config"]["model_type"]


def test_an_adapter_is_folded_before_it_is_combined():
    run = case("ds-zero3-lora-dp3").open()
    options = {"lora": "fold", "adapter_config": {"lora_alpha": 16}}
    folded = run.merge("folded", **options, **QUIET).path
    base = saved("base", {name: one * 0.9 for name, one in read(folded).items()})
    with pytest.raises(CkptlabError, match="lora='fold'"):
        combined([run, base])
    got = combined([run, base], method="slerp", t=0.3, dtype="bf16", **options)
    torch.testing.assert_close(got, combined([folded, base], method="slerp", t=0.3, dtype="bf16"), rtol=0.01, atol=1e-3)


def test_quantised_models_give_their_real_values_and_the_result_can_be_quantised():
    name, config = "model.layers.0.mlp.up_proj.weight", {"model_type": "other", "dtype": "float32"}
    torch.manual_seed(0)
    first, base = (saved(folder, {name: torch.randn(130, 140)}, config) for folder in ("first", "base"))
    fp8 = ckptlab.open(first).merge("fp8", format="hf", quantize="fp8", **QUIET).path
    plain = ckptlab.open(fp8).merge("plain", format="hf", dequantize=True, **QUIET).path
    want = combined([plain], base=base, format="hf", **DARE)
    assert_same(combined([fp8], base=base, format="hf", **DARE), want)
    assert "quantization_config" not in Path("out/config.json").read_text()
    want = read(ckptlab.open("out").merge("want", quantize="fp8", **QUIET).path)
    with ckptlab.limits(task_bytes=100_000, slice_bytes=30_000):
        assert_same(combined([fp8], base=base, quantize="fp8", **DARE), want)
    steps = ckptlab.open("out").metadata["ckptlab"]["steps"]
    assert [step["method"] for step in steps] == ["dequantize", "dare_ties", "quantize"]


def test_a_tie_stays_unless_some_model_has_parted_it():
    table = torch.arange(12.0).view(3, 4)
    for name, state in {"base": {"a": table, "b": table}, "tied": dict.fromkeys("ab", table * 3)}.items():
        torch.save(state, f"{name}.pt")
    ckptlab.combine(["tied.pt"], "out", base="base.pt", format="torch", **DARE, **QUIET)
    state = torch.load("out/pytorch_model.bin")
    assert state["a"].data_ptr() == state["b"].data_ptr()
    got = combined(["tied.pt", saved("parted", {"a": table * 5, "b": -table})])
    assert_same(got, {"a": table * 4, "b": table})


def test_mixed_dtypes_lose_nothing_and_integers_are_not_computed():
    base = saved("base", {"w": torch.ones(2).bfloat16(), "same": torch.ones(1).half(), "steps": torch.tensor(1)})
    other = saved("other", {"w": torch.full((2,), 1.001), "same": torch.ones(1).half(), "steps": torch.tensor(7)})
    with pytest.warns(CkptlabWarning, match="integer buffer, such as 'steps'"):
        got = combined([other], base=base, method="ties", density=0.5)
    assert_same(got, {"w": torch.tensor([1.001, 1]), "same": torch.ones(1).half(), "steps": torch.tensor(1)})


def test_a_tensor_of_one_model_alone_is_refused_until_it_is_excluded():
    models = saved("a", {"w": torch.ones(2)}), saved("b", {"w": torch.zeros(2), "score.weight": torch.ones(2)})
    with pytest.raises(CkptlabError, match=r"cannot be combined, as only the first has .*'score.weight'.*exclude"):
        combined(models)
    assert_same(combined(models, exclude="score.*"), {"w": torch.full((2,), 0.5)})


def test_added_tokens_are_refused_until_they_are_trimmed(export):
    name, state = "model.embed_tokens.weight", read(export)
    config = json.loads(Path(export, "config.json").read_text()) | {"vocab_size": 21}
    longer = saved("longer", state | {name: torch.cat([state[name], torch.ones(2, 8)])}, config)
    with pytest.raises(CkptlabError, match=r"\(21, 8\).*trim_vocab"):
        combined([longer, export], format="hf")
    assert_same(combined([longer, export], format="hf", trim_vocab=19), state)


def test_padding_does_not_enter_the_count():
    name, config = "model.embed_tokens.weight", {"model_type": "other", "vocab_size": 2}
    base = saved("base", {name: torch.zeros(2, 2)}, config)
    padded = saved("padded", {name: torch.tensor([[1.0, 2], [3, 4], [9, 9]])}, config)
    assert combined([padded], base=base, method="ties", density=0.5)[name].tolist() == [[0, 0], [3, 4], [9, 9]]


def test_other_tokens_and_other_settings_are_told(export):
    first, second = tuned(export, "first"), tuned(export, "second", rms_norm_eps=0.5)
    for folder in (first, second):
        Path(folder, "vocab.txt").write_text(folder)
    tokens, settings = ckptlab.combine([first, second], "out", format="hf", **QUIET).assumptions
    assert "different tokenizers" in tokens and "rms_norm_eps" in settings
    assert Path("out/vocab.txt").read_text() == "first"


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"method": "soup"}, "method"),
        ({"density": 0.5}, "density"),
        ({"base": "a"}, "base"),
        ({"weights": [1]}, "weights"),
        ({"weights": [1, -1]}, "weights"),
        ({"weights": [0, 0], "normalize": False}, "weights"),
        ({"weights": [1, float("nan")]}, "weights"),
        ({"weights": {"a": 1, "b": 1}}, "weights"),
        ({"states": "exp_avg"}, "states"),
        ({"lora": "fold"}, "lora"),
        ({"method": "slerp"}, "t"),
        ({"method": "slerp", "t": 1.5}, "t"),
        ({"method": "slerp", "t": 0.5, "weights": [1, 1]}, "weights"),
        ({"method": "slerp", "t": 0.5, "models": ["a"] * 3}, "method"),
        ({"method": "ties"}, "base"),
        ({"method": "ties", "base": "a", "density": 0}, "density"),
        ({"method": "ties", "base": "a", "seed": 1}, "seed"),
        ({"method": "ties", "base": 3}, "base"),
        ({"method": "task_arithmetic", "base": "a", "density": 0.5}, "density"),
        ({"method": "dare_ties", "base": "a", "seed": -1}, "seed"),
        ({"models": ["a", "nowhere"]}, "models"),
        ({"models": "a"}, None),
        ({"densty": 0.5}, None),
    ],
)
def test_what_does_not_fit_is_refused_by_name(options, fault):
    with pytest.raises(CkptlabError) as raised:
        combined(**{"models": [saved("a", {"w": torch.ones(2)})] * 2} | options)
    assert raised.value.option == fault
    assert not Path("out").exists()


def test_the_command_combines_and_inspect_says_how(capsys):
    a, b, base = (saved(name, {"w": torch.tensor(values)}) for name, values in VALUES.items())
    flags = ["--method", "ties", "--base", base, "--weights", "2,1", "--density", "0.5", "--no-normalize"]
    assert main(["combine", a, b, "out", *flags]) == 0
    assert read("out")["w"].tolist() == [9, 4]
    assert main(["inspect", "out"]) == 0
    settings = f"weights=[2.0, 1.0], density=0.5, normalize=False, scale=1.0, base={str(Path(base).resolve())!r}"
    assert f"Made by ties ({settings}) from {Path(a).resolve()}, {Path(b).resolve()}" in capsys.readouterr().out


def test_models_and_output_may_be_in_a_store(memory):
    for name, values in VALUES.items():
        memory.fs.put(saved(name, {"w": torch.tensor(values)}), f"{memory.url}/{name}", recursive=True)
    a, b, base, out = (f"{memory.url}/{name}" for name in (*VALUES, "out"))
    ckptlab.combine([a, b], out, "ties", base=base, density=0.5, **QUIET)
    assert ckptlab.open(out).tensor("w").tolist() == [5, 4]
