"""Family files: what `extends` and `false` do, and which mistakes are refused when a file is loaded."""

from importlib import resources

import pytest

from ckptlab import CkptlabError
from ckptlab.models.family import load_families

OURS = resources.files("ckptlab.models.families")
HEAD = 'extends = "llama"\nname = "Mine"\nmodel_type = "mine"\narchitecture = "MineForCausalLM"\n'


@pytest.fixture
def load(tmp_path):
    def load(**files):
        for stem, text in files.items():
            (tmp_path / f"{stem}.toml").write_text(text)
        return {family.name: family for family in load_families([OURS, tmp_path])}

    return load


def test_tables_are_merged_key_by_key_along_a_chain_and_the_base_stays_as_it_was(load):
    found = load(a=HEAD.replace('"llama"', '"z"') + "[defaults]\ncontext = 8", z='extends = "llama"\ndefaults.eps = 1')
    assert list(found) == [*(family.name for family in load_families([OURS])), "Mine"]  # z is only a base
    assert found["Mine"].defaults == found["Llama"].defaults | {"context": 8, "eps": 1}
    assert found["Mine"].namings == found["Llama"].namings
    assert (found["Llama"].defaults["context"], found["Llama"].defaults["eps"]) == (4096, 1e-5)


def test_false_drops_a_module_a_key_of_the_config_or_a_naming(load):
    dropped = 'meta = false\nconfig.head_dim = false\nhuggingface."model.layers.{layer}.mlp.gate_proj" = false'
    mine = load(mine=HEAD + dropped)["Mine"]
    assert ("meta" in mine.namings, "head_dim" in mine.config, "gate" in mine.roles) == (False, False, False)
    assert mine.place_of("huggingface", "model.layers.3.mlp.gate_proj.weight") is None
    assert mine.place_of("megatron", "decoder.layers.3.mlp.linear_fc1.weight").module.roles == ("up",)


def test_a_file_may_have_the_name_of_another_packages_and_its_neighbours_extend_it(load):
    found = load(qwen2=HEAD + "defaults.context = 8", z='extends = "qwen2"\nname = "Z"\nmodel_type = "z"')
    assert [found[name].defaults["context"] for name in ("Qwen2", "Mine", "Z")] == [4096, 8, 8]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("name = ", "Invalid value"),
        (HEAD.replace("llama", "lama"), "'lama' is not defined"),
        (HEAD.replace("llama", "mine"), "extends itself"),
        (HEAD + "position = 'alibi'", "'position'"),
        (HEAD + "positions = 'rope'", "positions must be"),
        (HEAD + "huggingface = 3", "int"),
        (HEAD + "huggingface.extra = 'quay'", "'quay' is not defined"),
        (HEAD + "huggingface.extra = { role = 'positions', transpose = true }", "'transpose'"),
        (HEAD + "huggingface.extra = 'q'", r"\[huggingface\] must use the role q once"),
        (HEAD + "meta.norm = false", r"\[meta\] must use the role final_norm once"),
        (HEAD + "biases.query = true", "'query' is not defined"),
        (HEAD + "roles.q = { axes = 'q_width hidden', tp = 'qwidth' }", "tp of q"),
    ],
)
def test_a_mistake_is_refused_with_its_file(load, tmp_path, text, complaint):
    with pytest.raises(CkptlabError, match=complaint) as caught:
        load(mine=text)
    assert caught.value.file == str(tmp_path / "mine.toml")
