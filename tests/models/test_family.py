"""Family files: what `extends` and `false` do, and which mistakes are refused when a file is loaded."""

import re
from importlib import resources
from pathlib import Path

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


def test_the_manual_lists_every_family_with_its_trainers():
    page = (Path(__file__).parents[2] / "docs/families.md").read_text()
    rows = [
        [cell.strip() for cell in line.split("|")[1:4]]
        for line in page.splitlines()
        if re.match(r"\| [^|`]+\| `\w+` \|", line)
    ]
    listed = {(name, kind.strip("`"), frozenset(filter(None, titles.split(", ")))) for name, kind, titles in rows[1:]}
    assert listed == {
        (
            one.name,
            one.model_type,
            frozenset(one.trainers[naming].title for naming in one.namings.keys() & one.trainers),
        )
        for one in load_families([OURS])
    }


def test_a_child_with_an_order_of_its_own_does_not_lend_it_to_its_bases_relatives(load):
    found = load(mine=HEAD + 'parameter_order = "norm layers"')
    assert "phi3" in found["Llama"].ordered_alike
    assert found["Mine"].ordered_alike == ()


def test_a_further_naming_may_stack_roles_and_experts(load):
    text = """
    trainers.other = { title = "Other", like = "megatron" }
    [other]
    "decoder.layers.{layer}.mlp.experts.local_experts.{expert}.linear_fc1" = false
    "decoder.layers.{layer}.w13" = { concat = ["expert_gate", "expert_up"], join = "stacked" }
    """
    mine = load(mine=HEAD.replace('"llama"', '"mixtral"') + text)["Mine"]
    place = mine.place_of("other", "decoder.layers.3.w13.weight")
    assert mine.shape(place, {"experts": 5, "expert_ffn": 7, "hidden": 11}) == (5, 2, 7, 11)
