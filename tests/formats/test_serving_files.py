"""What comes along with the weights, in merges and reshapes, and what stays behind."""

import json

import pytest
from cases import case, contents

import ckptlab

HUB, ZERO = case("hf-sharded-safetensors"), case("ds-zero2-bf16-dp4-accum2")
QUIET = {"progress": False, "sync": False}
SERVING = {
    "tokenizer.json": "{}",
    "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["run_tokens.Own", null]}}',
    "run_tokens.py": "from .train_utils import pad\nraise SystemExit",  # named as a script is, but an auto_map wants it
    "train_utils.py": "pad = 0",
    "tekken.json": "{}",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
    "1_Pooling/config.json": "{}",
    "audio_frontend.cfg": "of a kind that nobody has listed",
    "LICENSE": "Keep this with the model.",
}
LEFT = {
    ".env": "may hold a secret",
    "hf_token.txt": "may hold a secret",
    "notes.txt": "may hold a secret",
    "slurm-7.out": "a log or a result",
    "wandb/": "a log or a result",
    "train.py": "for training",
    "corpus.jsonl": "data",
    "README.md": "documentation",
    "blob.dat": "has 100 MB",
    "linked.txt": "links to elsewhere",
}


def plant(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def texts(folder, names):
    return {name: (folder / name).read_text() for name in names}


def test_an_export_takes_all_but_what_it_names(tmp_path):
    source = HUB.copy(tmp_path)
    before = set(contents(source.open().merge(tmp_path / "plain", format="hf", **QUIET).path))
    plant(source.path, SERVING | {name.replace("/", "/x"): "x" for name in LEFT if name != "linked.txt"})
    plant(source.path, {"notes.txt": "log in with hf_" + "a1" * 17, "trainer_state.json": "{}"})
    (source.path / "linked.txt").symlink_to(plant(tmp_path, {"diary": "private"}) / "diary")
    with (source.path / "blob.dat").open("wb") as file:
        file.truncate(10**8)
    result = source.open().merge(tmp_path / "out", format="hf", **QUIET)
    assert set(contents(result.path)) == before | set(SERVING)
    assert texts(result.path, SERVING) == SERVING
    assert set(result.left_behind) == {f"{name} ({reason})" for name, reason in LEFT.items()}
    assert "Left behind: " in repr(result)


@pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")
@pytest.mark.parametrize("format", ["deepspeed", "universal", "dcp"])
def test_a_reshape_takes_them_too_and_an_export_of_it_has_them(tmp_path, format):
    source = ZERO.copy(tmp_path)
    plant(source.path, SERVING | {"config.json": '{"model_type": "own"}', "hf_token.txt": "x"})
    result = source.open().reshape(dp=2).write(tmp_path / "out", format=format, **QUIET)
    assert result.left_behind == ("hf_token.txt (may hold a secret)",)
    assert not (result.path / "hf_token.txt").exists()
    export = ckptlab.open(result.path).merge(tmp_path / "export", format="hf", **QUIET).path
    assert texts(export, SERVING) == SERVING


def test_a_folder_that_is_no_models_gives_nothing(tmp_path):
    source = ZERO.copy(tmp_path)
    for file in source.path.glob("*config.json"):
        file.unlink()
    plant(source.path, {"todo.txt": "x"})
    result = source.open().merge(tmp_path / "out", format="hf", config={"model_type": "own"}, **QUIET)
    assert set(contents(result.path)) == {"config.json", "model.safetensors"}


def test_a_file_that_a_live_run_rewrites_does_not_stop_the_export(tmp_path):
    source = HUB.copy(tmp_path)
    ck = ckptlab.open(plant(source.path, {"status.json": "1"}))
    plant(source.path, {"status.json": "20"})
    assert ck.merge(tmp_path / "out", format="hf", **QUIET).left_behind == ("status.json (is still being written)",)


def test_a_nested_model_folder_is_flattened(tmp_path):
    source = ZERO.copy(tmp_path)
    plant(source.path / "huggingface", SERVING | {"config.json": "{}"})
    out = source.open().merge(tmp_path / "out", format="hf", config={"model_type": "own"}, **QUIET).path
    assert texts(out, SERVING) == SERVING


def test_two_tokenizers_never_mix(tmp_path):
    first, second = (HUB.copy(tmp_path / name).path for name in "ab")
    plant(first, {"tokenizer.json": '"first"'})
    plant(second, {"tokenizer.model": "second", "chat_template.jinja": "second", "modeling_own.py": "second"})
    out = ckptlab.average([first, second], tmp_path / "out", format="hf", **QUIET).path
    assert {"tokenizer.json", "modeling_own.py"} <= set(contents(out))
    assert not {"tokenizer.model", "chat_template.jinja"} & set(contents(out))


def test_overwriting_removes_the_old_tokenizers_templates(tmp_path):
    first, second = (HUB.copy(tmp_path / name).path for name in "ab")
    ckptlab.open(plant(first, SERVING)).merge(tmp_path / "out", format="hf", **QUIET)
    ckptlab.open(plant(second, {"vocab.txt": "a"})).merge(tmp_path / "out", format="hf", overwrite=True, **QUIET)
    assert not {"tekken.json", "additional_chat_templates/tools.jinja"} & set(contents(tmp_path / "out"))


def test_code_that_is_named_and_absent_is_warned_of(tmp_path):
    source = HUB.copy(tmp_path)
    config = json.loads((source.path / "config.json").read_text())
    config["auto_map"] = {"AutoModel": "modeling_own.Model", "AutoConfig": "org/name--configuration_own.Config"}
    plant(source.path, {"config.json": json.dumps(config)})
    with pytest.warns(ckptlab.CkptlabWarning, match=r"names modeling_own\.py, which"):
        source.open().merge(tmp_path / "out", format="hf", **QUIET)
