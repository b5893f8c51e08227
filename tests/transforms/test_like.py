"""An export like its base: names, dtypes, ties, vocabulary, config and side files, and what is refused."""

import json

import pytest
import torch
from cases import assert_same, case, contents
from safetensors.torch import load_file, save_file

import ckptlab
from ckptlab import CkptlabError, CkptlabWarning, cli

MEGATRON = case("megatron-dist-tp2-pp2-tied-distopt")
QUIET = {"progress": False, "sync": False}
EMBEDDING, HEAD, GATE, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.mixer.decay", "model.norm.weight"
CONFIG = {"model_type": "unheard_of", "architectures": ["OddForCausalLM"], "vocab_size": 6, "dtype": "bfloat16"}
CONFIG |= {"tie_word_embeddings": True, "rope_theta": 1e4, "max_position_embeddings": 64, "eos_token_id": 1}
TOKENIZER = {"model": {"vocab": {"a": 0, "b": 1}}, "added_tokens": []}
pytestmark = pytest.mark.filterwarnings("error::ckptlab.CkptlabWarning")


def weights(seed, rows=6):
    torch.manual_seed(seed)
    return {EMBEDDING: torch.randn(rows, 4), GATE: torch.randn(3), NORM: torch.randn(4)}


def as_the_base(tensors):
    return {name: tensor if name == GATE else tensor.bfloat16() for name, tensor in tensors.items()}


def model(folder, tensors, **files):
    folder.mkdir()
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


@pytest.fixture
def base(tmp_path):
    folder = model(tmp_path / "base", as_the_base(weights(0)), config=CONFIG, tokenizer=TOKENIZER)
    (folder / "chat_template.jinja").write_text("the base's")
    return folder


@pytest.fixture
def export(tmp_path, base):
    """Export a run of these tensors and JSON files; return the output's tensors and config."""

    def run(tensors, files=None, like=base, **options):
        number = len(list(tmp_path.iterdir()))
        source = model(tmp_path / f"run{number}", tensors, **(files or {}))
        run.out = ckptlab.open(source).merge(tmp_path / f"out{number}", like=like, **QUIET, **options).path
        return read(run.out)

    return run


def read(folder):
    tensors = {name: one for file in folder.glob("*.safetensors") for name, one in load_file(file).items()}
    return tensors, json.loads((folder / "config.json").read_text())


def test_an_unknown_family_gets_the_bases_dtypes_ties_and_files(export, base):
    tuned = weights(1)
    got, config = export(tuned | {HEAD: tuned[EMBEDDING]}, max_shard_size=1000)  # as FSDP saves a tie
    assert_same(got, as_the_base(tuned))
    assert config == CONFIG
    assert all(contents(export.out)[name] == contents(base)[name] for name in ("tokenizer.json", "chat_template.jinja"))


def test_dtype_replaces_the_main_one_and_keep_dtype_the_bases(export):
    tuned = weights(1)
    got, config = export(tuned, dtype="fp16", keep_dtype="*norm*")
    assert_same(got, tuned | {EMBEDDING: tuned[EMBEDDING].half()})  # rounded once, and not by way of bf16
    assert config["dtype"] == "float16"
    assert export(tuned, keep_dtype="*norm*")[0][NORM].dtype == torch.float32


@pytest.mark.parametrize(
    ("change", "options", "said"),
    [
        ({NORM: None}, {}, r"lacks 1 tensor of the base \(model.norm.weight\)"),
        ({"v_head.weight": torch.ones(2)}, {}, r"1 tensor that the base lacks \(v_head.weight\).*exclude"),
        ({NORM: torch.ones(5)}, {}, r"'model.norm.weight' has shape \(5,\) where the base has \(4,\)"),
        ({NORM: torch.ones(4, dtype=torch.int8)}, {}, "is int8 where the base has bfloat16"),
        ({HEAD: torch.ones(6, 4)}, {}, "only the base ties 'lm_head.weight'"),
        ({EMBEDDING: torch.ones(8, 4)}, {}, "8 tokens and the base has 6.*trim_vocab=6"),
        ({}, {"format": "torch"}, "like writes a model's folder"),
    ],
)
def test_what_does_not_fit_is_named(export, change, options, said):
    with pytest.raises(CkptlabError, match=said):
        export({name: one for name, one in (weights(1) | change).items() if one is not None}, **options)


def test_a_head_that_the_run_untied_is_kept(export):
    tuned = weights(1) | {HEAD: torch.ones(6, 4)}
    with pytest.warns(CkptlabWarning, match="has its own lm_head.weight"):
        got, config = export(tuned, {"config": CONFIG | {"tie_word_embeddings": False}})
    assert_same(got, as_the_base(tuned))
    assert config["tie_word_embeddings"] is False


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_head_that_the_base_stores_is_written(export, tmp_path, is_tied):
    held, tuned = as_the_base(weights(0)), weights(1)
    other = model(tmp_path / "other", held | {HEAD: held[EMBEDDING]}, config=CONFIG | {"tie_word_embeddings": is_tied})
    got, config = export(tuned, {"config": CONFIG}, like=other)
    assert_same(got, as_the_base(tuned | {HEAD: tuned[EMBEDDING]}))
    assert config["tie_word_embeddings"] is is_tied


def test_added_tokens_bring_the_runs_tokenizer(export):
    tuned, tokenizer = weights(1, rows=7), TOKENIZER | {"added_tokens": [{"id": 6, "content": "<end>"}]}
    with pytest.warns(CkptlabWarning, match="run's vocabulary is not the base's|keeps its 7 rows"):
        got, config = export(tuned, {"tokenizer": tokenizer, "config": CONFIG | {"vocab_size": 7, "eos_token_id": 6}})
    assert_same(got, as_the_base(tuned))
    assert config == CONFIG | {"vocab_size": 7, "eos_token_id": 6}
    assert json.loads((export.out / "tokenizer.json").read_text()) == tokenizer
    assert not (export.out / "chat_template.jinja").exists()


def test_a_tokenizer_that_was_only_saved_anew_is_the_bases_and_shows_padding(export, base):
    tuned = weights(1, rows=8)
    files = {"tokenizer": TOKENIZER | {"padding": "left"}, "tokenizer_config": {"chat_template": "the base's\n"}}
    got, _ = export(tuned, files)
    assert torch.equal(got[EMBEDDING], tuned[EMBEDDING][:6].bfloat16())
    assert contents(export.out)["tokenizer.json"] == contents(base)["tokenizer.json"]
    with pytest.warns(CkptlabWarning, match="run's chat template is not the base's"):
        export(tuned, files | {"tokenizer_config": {"chat_template": "new"}})
    assert not (export.out / "chat_template.jinja").exists()  # it would override the run's


def test_settings_that_the_run_changed_are_kept_and_its_bookkeeping_is_not(export):
    own = {key: value for key, value in CONFIG.items() if key != "rope_theta"}
    own |= {"max_position_embeddings": 8, "dtype": "float32", "use_cache": False}
    assert export(weights(1), {"config": own | {"rope_parameters": {"rope_theta": 1e4}}})[1] == CONFIG
    with pytest.warns(CkptlabWarning, match=r"keeps the run's rope_theta=500000"):
        _, config = export(weights(1), {"config": own | {"rope_parameters": {"rope_theta": 5e5}}})
    assert config == CONFIG | {"rope_theta": 5e5}
    with pytest.raises(CkptlabError, match="it is a other model"):
        export(weights(1), {"config": CONFIG | {"model_type": "other"}})


def test_a_processor_that_the_run_changed_is_pointed_out(export, base):
    (base / "preprocessor_config.json").write_text('{"size": 224, "image_processor_type": "A"}')
    export(weights(1), {"preprocessor_config": {"size": 224, "image_processor_type": "AFast"}})
    with pytest.warns(CkptlabWarning, match="preprocessor_config.json is the base's.*differs in size"):
        export(weights(1), {"preprocessor_config": {"size": 448}})


def test_old_spellings_constants_and_prediction_layers_follow_the_base(export, tmp_path):
    only_there = {"h.0.attn.bias": torch.ones(2, dtype=torch.bool), "mtp.fc.weight": torch.ones(2)}
    other = model(tmp_path / "other", {"h.0.ln.gamma": torch.zeros(2)} | only_there, config={"model_type": "old"})
    with pytest.warns(CkptlabWarning, match="no prediction layers"):
        got, _ = export({"transformer.h.0.ln.weight": torch.ones(2)}, like=other)
    assert_same(got, {"h.0.ln.gamma": torch.ones(2)} | only_there)


def test_the_base_is_never_overwritten(tmp_path, base):
    run, before = ckptlab.open(model(tmp_path / "run", weights(1))), contents(base)
    for out in (base, base / "inside"):
        with pytest.raises(CkptlabError, match="never changed"):
            run.merge(out, like=base, overwrite=True, **QUIET)
    assert contents(base) == before


@pytest.mark.parametrize("verb", ["average", "combine"])
def test_a_mean_on_the_command_line(tmp_path, base, verb):
    a, b = weights(1), weights(2)
    runs = [str(model(tmp_path / name, one)) for name, one in (("a", a), ("b", b))]
    cli.main([verb, *runs, str(tmp_path / "out"), "--like", str(base)])
    assert_same(read(tmp_path / "out")[0], as_the_base({name: a[name] * 0.5 + b[name] * 0.5 for name in a}))


def test_a_fold(tmp_path, base):
    linear, config = {"model.proj.weight": torch.eye(2)}, {"model_type": "unheard_of"}
    exact, pattern = (
        model(tmp_path / name, one, config=config) for name, one in (("a", linear), ("b", as_the_base(linear)))
    )
    factors = {"base_model.model.model.proj.lora_A.weight": torch.ones(1, 2)}
    factors["base_model.model.model.proj.lora_B.weight"] = torch.ones(2, 1)
    save_file(factors, tmp_path / "adapter.safetensors")
    scale = {"lora_alpha": 1, "use_rslora": False}
    ckptlab.open(tmp_path / "adapter.safetensors").merge(
        tmp_path / "out", lora="fold", base=exact, like=pattern, adapter_config=scale, **QUIET
    )
    assert_same(read(tmp_path / "out")[0], {"model.proj.weight": (torch.eye(2) + 1).bfloat16()})


def test_megatron_is_converted_and_trimmed_and_keeps_what_it_records(tmp_path):
    ck, unrecorded = MEGATRON.open(), {"bos_token_id": 1, "eos_token_id": 2, "rms_norm_eps": 1e-3, "rope_theta": 7.0}
    published = ck.merge(tmp_path / "base", "fp16", "hf", trim_vocab=True, config=unrecorded, **QUIET).path
    tensors, config = read(published)
    got, written = read(ck.merge(tmp_path / "out", like=published, **QUIET).path)
    assert_same(got, tensors)
    assert written == config
    (published / "config.json").write_text(json.dumps(config | {"hidden_act": "gelu"}))
    with pytest.warns(CkptlabWarning, match="keeps the run's hidden_act='silu'"):
        assert read(ck.merge(tmp_path / "again", like=published, **QUIET).path)[1] == config


def test_a_head_that_differs_from_the_embedding_only_in_a_new_token_is_not_dropped(export, tmp_path):
    config, tuned = CONFIG | {"vocab_size": 1000}, weights(1, 1000)
    base = model(tmp_path / "wide", weights(0, 1000), config=config)
    tuned[HEAD] = tuned[EMBEDDING].clone()
    tuned[HEAD][950] += 1
    with pytest.raises(CkptlabError, match="only the base ties"):
        export(tuned, like=base)
    with pytest.warns(CkptlabWarning, match="Both are written, untied"):
        got, _ = export(tuned, {"config": config | {"tie_word_embeddings": False}}, like=base)
    assert_same(got, tuned)
