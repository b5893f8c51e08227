import pytest

from ckptlab.api.options import STEP_SETTINGS
from ckptlab.basics.options import options_of
from ckptlab.errors import CkptlabError
from ckptlab.pipeline.merge import merge_options
from ckptlab.storage.sinks.base import already_exists
from ckptlab.storage.sinks.outputs import Output
from ckptlab.widgets.form import Form


def marked(form):
    return [name for name, box in form.fields.items() if "ckptlab-marked" in box._dom_classes]


@pytest.fixture
def form():
    return Form([*merge_options(), *options_of(Output)], labels={"format": {"plain": "safetensors", "Hub": "hf"}})


def test_a_form_gives_back_what_it_was_shown(form):
    assert form.values == {}
    values = {"format": "hf", "exclude": ["a.*", "b"], "config": {"n": 1}, "trim_vocab": 7, "sync": False}
    form.show(values)
    assert form.values == values and form.more.value
    form.show()
    assert form.values == {}


def test_a_flag_without_a_default_can_be_on_off_or_left_out():
    form = Form(STEP_SETTINGS)
    form.fields["recompute"].label = "off"
    assert form.values == {"recompute": False}


def test_an_error_opens_and_marks_its_box_until_that_changes(form):
    error = CkptlabError("/a/format=2 needs a size. Give it, as in trim_vocab=32000.", "/a/format=2", "trim_vocab")
    said = form.point_out(error, str(error))
    assert said == f"/a/format=2 needs a size. Give it, as in “{form.options['trim_vocab'].title}: 32000”."
    assert form.more.value and marked(form) == ["trim_vocab"]
    form.fields["trim_vocab"].value = "9"
    assert not marked(form)


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (already_exists("/out"), "or tick “Overwrite” to replace"),
        (CkptlabError("Use format='hf'.", None, "format"), "Use “Format: Hub”."),
        (CkptlabError("The base lacks adapter_config.json.", None, "base"), "adapter_config.json. See “Base”."),
    ],
)
def test_a_message_is_in_the_words_of_the_boxes(form, error, words):
    assert words in form.point_out(error, str(error))
