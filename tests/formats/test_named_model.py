"""A model that an option names: a folder, or a Hub id that is in the cache or on a stand-in for the Hub."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from cases import case
from huggingface_hub import constants, errors

import ckptlab
from ckptlab.formats.named_model import read_model
from ckptlab.storage.remote.hub import HubModel

HUB, COMMIT = case("hf-sharded-safetensors"), "a" * 40


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder of acme/tiny in a cache, with the Hub switched off."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    repo = tmp_path / "cache" / "models--acme--tiny"
    folder = shutil.copytree(HUB.open().path, repo / "snapshots" / COMMIT)
    (folder / "tokenizer_config.json").write_text("{}")
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(COMMIT)
    return folder


def hub_raises(monkeypatch, kind):
    def refuse(*_, **__):
        raise kind("refused", response=SimpleNamespace(headers={}, request=None))

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", refuse)


@pytest.mark.parametrize("name", ["acme/tiny", "acme/tiny@main", f"acme/tiny@{COMMIT}"])
def test_a_cached_model_needs_no_network(snapshot, name):
    index = read_model(name, "base")
    assert (index.path, index.assumptions) == (str(snapshot), [])


def test_another_revision_is_not_taken_from_the_cache(snapshot):
    with pytest.raises(ckptlab.CkptlabError, match=r"acme/tiny@v2 is not a folder in .*offline") as raised:
        read_model("acme/tiny@v2", "base")
    assert raised.value.option == "base"


def test_a_cache_that_lacks_a_shard_does_not_serve(snapshot):
    next(snapshot.glob("*.safetensors")).unlink()
    with pytest.raises(ckptlab.CkptlabError, match="nor whole in the Hugging Face cache"):
        read_model("acme/tiny", "base")


def test_a_cache_without_a_tokenizer_serves_only_while_the_hub_is_away(snapshot, monkeypatch):
    for file in snapshot.glob("tokenizer*"):
        file.unlink()
    assert "has no tokenizer" in read_model("acme/tiny", "base").assumptions[0].text
    monkeypatch.setattr(HubModel, "url", lambda *_: HUB.open().path)
    assert read_model("acme/tiny", "base").path == HUB.open().path


@pytest.mark.parametrize(
    ("kind", "said"),
    [(errors.GatedRepoError, "gated model.*hf auth login"), (errors.RepositoryNotFoundError, "not a folder.*spelling")],
)
def test_the_hubs_refusals_are_explained(snapshot, monkeypatch, kind, said):
    hub_raises(monkeypatch, kind)
    with pytest.raises(ckptlab.CkptlabError, match=said):
        read_model("acme/other", "base")


def test_a_slip_in_a_local_path_is_no_hub_id(snapshot, tmp_path):
    (tmp_path / "acme").mkdir()
    with pytest.raises(FileNotFoundError, match="acme/tiny does not exist"):
        read_model("acme/tiny", "base")
    assert not any(
        map(HubModel.named, ["./a/b", "/a/b", "~/b", "a/b/c", "a/b.safetensors", "s3://a/b", tmp_path / "b"])
    )


def test_a_revision_reaches_the_url(snapshot, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda *_, **__: None)
    assert HubModel.named("org/name@refs/pr/1").url({}) == "hf://org/name@refs%2Fpr%2F1"


def test_config_takes_a_folder(tmp_path):
    (tmp_path / "config.json").write_text('{"bos_token_id": 7}')
    HUB.open().merge(tmp_path / "out", format="hf", config=tmp_path, progress=False)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["bos_token_id"] == 7


def test_a_hub_id_that_is_opened_as_a_path_is_told_its_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ckptlab.CkptlabError, match="write hf://org/model"):
        ckptlab.open("org/model")
