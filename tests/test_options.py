"""Signatures, flags and the manual agree with the declared options, and errors say which file and option is at fault.

`make tables` runs this file, which rewrites the manual's tables.
"""

import inspect
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from cases import case

import ckptlab
from ckptlab.api import options
from ckptlab.api.plan import Plan
from ckptlab.basics.options import checked, options_of
from ckptlab.cli.arguments import parser
from ckptlab.cli.commands import JOB_OPTIONS
from ckptlab.core.hints import Hints
from ckptlab.errors import HintError
from ckptlab.pipeline.merge import merge_options
from ckptlab.storage.dtypes import DTYPES, TRAINING_FLOATS
from ckptlab.transforms.combine import OPTIONS as COMBINE_OPTIONS

PAGES = sorted(Path(__file__).parent.parent.glob("docs/*.md"))
MARKED = re.compile(r"(<!-- options: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
TABLES = {
    "merge": merge_options(),
    "job": JOB_OPTIONS,
    "combine": COMBINE_OPTIONS,
    "hints": options_of(Hints),
    "reshape": {one.name: one for one in (*options.RESHAPE_OPTIONS, *options.WRITE_OPTIONS)}.values(),
    "traffic": [*options.STEP_SETTINGS, *options.TRAFFIC_OPTIONS],
    "layouts": options.LAYOUTS_OPTIONS,
    "report": options.REPORT_OPTIONS,
}
VERBS = {"merge": "merge", "job": "merge", "combine": "combine", "reshape": "reshape", "report": "report"}
SAMPLE = "ds-zero2-bf16-dp4-accum2"


def flags(verb):
    (verbs,) = parser()._subparsers._group_actions
    return {one.dest: one.option_strings[0] for one in verbs.choices[verb]._actions if one.option_strings}


def table(name):
    flag_of = flags(VERBS[name]) if name in VERBS else None
    rows = [["Hint" if name == "hints" else "Option", *["Flag"] * bool(flag_of), "Meaning"]]
    for one in TABLES[name]:
        choices = ", ".join(f"`{choice}`" for choice in one.kind.choices)
        text = one.help + f" One of {choices}." * bool(choices) + f" For example, `{one.example}`." * bool(one.example)
        text += f" The default is `{one.default}`." * bool(one.default)
        flag = [f"`{flag_of[one.name]}`" if one.name in flag_of else ""] if flag_of else []
        rows.append([f"`{one.name}`", *flag, text])
    head, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([head, "|---" * len(rows[0]) + "|\n", *body])


def rewritten(page):
    return MARKED.sub(lambda match: match[1] + table(match[2]) + match[3], page.read_text(encoding="utf-8"))


def test_the_manual_has_each_table_as_declared():
    texts = {page: page.read_text(encoding="utf-8") for page in PAGES}
    assert {match[2] for text in texts.values() for match in MARKED.finditer(text)} == TABLES.keys()
    assert [page.name for page in PAGES if rewritten(page) != texts[page]] == [], "Run `make tables`."


@pytest.mark.parametrize(
    ("function", "declared", "may_lack"),
    [
        (ckptlab.Checkpoint.merge, [*merge_options(), *JOB_OPTIONS], []),
        (ckptlab.Checkpoint.reshape, options.RESHAPE_OPTIONS, []),
        (Plan.write, [*options.WRITE_OPTIONS, *JOB_OPTIONS], []),
        (ckptlab.Checkpoint.traffic, options.TRAFFIC_OPTIONS, options.STEP_SETTINGS),
        (ckptlab.Checkpoint.memory, [], options.STEP_SETTINGS),
        (ckptlab.Checkpoint.layouts, options.LAYOUTS_OPTIONS, []),
        (ckptlab.Checkpoint.report, options.REPORT_OPTIONS, JOB_OPTIONS),
    ],
)
def test_a_signature_has_the_declared_names_and_defaults(function, declared, may_lack):
    found = {
        one.name: None if one.default is one.empty else one.default
        for one in inspect.signature(function).parameters.values()
        if one.name not in ("self", "out", "path") and one.kind is not one.VAR_KEYWORD
    }
    assert found == {one.name: one.default for one in (*declared, *(one for one in may_lack if one.name in found))}


def test_average_has_the_flags_of_merge():
    assert set(flags("merge").values()) - set(flags("average").values()) == {"--rescue"}


@pytest.mark.parametrize("name", TABLES)
def test_examples_and_choices_can_be_typed(name):
    for one in TABLES[name]:
        assert len(one.title) <= 20
        for text in filter(None, [one.example, *map(str, one.kind.choices)]):
            assert checked([one], {one.name: one.kind.parse(text)}, None)[one.name] is not None


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("stage_bounds", "0,3,8", (0, 3, 8)),
        ("zero_stage", "0", 0),
        ("include", "*.a, *.b", ["*.a", "*.b"]),
        ("max_shard_size", "2kB", 2000),
        ("gpu_memory", "80e9", 80 * 10**9),
        ("gpu_memory", "80GB", 80 * 10**9),
        ("gpu_memory", "80", 80 * 10**9),
        ("gpu_memory", "79.6", 796 * 10**8),
        ("gpu_memory", "80Gi", 80 * 2**30),
        ("max_shard_size", "5", 5 * 10**9),
        ("max_shard_size", "5B", 5),
        ("max_shard_size", "4.1G", 41 * 10**8),
        ("max_shard_size", "5e9", 5 * 10**9),
        ("max_shard_size", "4,096", 4096),
        ("gpus", "1,024", 1024),
        ("seq_len", "8,192", 8192),
        ("seq_len", "1e5", 100_000),
        ("stage_bounds", "0 3 8", (0, 3, 8)),
        ("stage_bounds", "0,100,200", (0, 100, 200)),
        ("gated", "False", False),
        ("weights_key", "0", "0"),
    ],
)
def test_typed_text_becomes_a_value(name, text, value):
    (one,) = (one for declared in TABLES.values() for one in declared if one.name == name)
    assert checked([one], {name: one.kind.parse(text)}, None) == {name: value}


def refusal(call, *args, **given):
    """Return the error of a call, as it would come back from another process."""
    with pytest.raises(ckptlab.CkptlabError) as raised:
        call(*args, **given)
    return pickle.loads(pickle.dumps(raised.value))


def test_a_bad_option_is_named_in_a_field(tmp_path):
    ck, out = case(SAMPLE).open(), tmp_path / "out"
    for call, args, name, value in [
        (ck.merge, [out], "overwrite", "no"),
        (ck.merge, [out], "device", "tpu"),
        (ck.merge, [out], "cancel", True),
        (ck.reshape, [], "zero_stage", True),
        (ck.reshape, [], "stage_bounds", [3, 0]),
        (ck.reshape().write, [out], "format", "gguf"),
        (ck.traffic, [], "bandwidth", (1, 2, 3)),
        (ck.memory, [], "top_k", 0),
        (ck.layouts, [4], "gpu_memory", -80),
    ]:
        assert refusal(call, *args, **{name: value}).option == name
    assert not out.exists()
    assert refusal(ck.reshape, tp=0).file == ck.path
    (out / "model.safetensors").parent.mkdir()
    (out / "model.safetensors").touch()
    error = refusal(ck.merge, out)
    assert (error.file, error.option) == (str(out), "overwrite")


def test_a_hint_that_contradicts_the_files_is_named_in_a_field():
    error = refusal(case("torch-legacy").open, hints={"weights_key": "nothing"})
    assert isinstance(error, HintError)
    assert (error.file, error.options) == (case("torch-legacy").open().path, ("weights_key",))


def test_a_damaged_or_absent_file_is_named_in_a_field(tmp_path):
    copy = Path(shutil.copytree(case(SAMPLE).open().path, tmp_path / "step"))
    cut = sorted(copy.glob("*optim_states.pt"))[1]
    cut.write_bytes(cut.read_bytes()[:100])
    assert refusal(ckptlab.open, copy).file == str(cut)
    assert refusal(ckptlab.open, tmp_path / "nowhere").file == str(tmp_path / "nowhere")


@pytest.mark.parametrize("name", TRAINING_FLOATS)
def test_a_declared_float_is_torchs(name):
    torch = pytest.importorskip("torch")
    limits, declared = torch.finfo(getattr(torch, name)), DTYPES[name]
    assert (2.0**-declared.mantissa, declared.smallest) == (limits.eps, limits.smallest_normal * limits.eps)
    bits = np.array([declared.first_special], f"u{declared.size}").tobytes()
    assert torch.frombuffer(bytearray(bits), dtype=getattr(torch, name)).item() == float("inf")


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(rewritten(page), encoding="utf-8")
