"""The Merge tab combines models."""

from html import unescape

import torch
from safetensors.torch import load_file, save_file

from ckptlab.widgets import MergeTab
from ckptlab.widgets.panel import wait_for


def refusal(tab):
    wait_for(tab.writer)
    return unescape(tab.writer.refusal.notice.value)


def shown(tab):
    return {name for name, box in tab.settings.fields.items() if box.layout.display != "none"}


def test_a_method_shows_its_settings_and_runs_as_its_python_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, values in {"a": [5.0, 2.0], "b": [0.0, 4.0], "base": [1.0, 1.0]}.items():
        save_file({"w": torch.tensor(values)}, f"{name}.safetensors")
    tab = MergeTab("a.safetensors")
    tab.out.value, tab.others.value, tab.overwrite.value = "out", "b.safetensors", True
    assert shown(tab) == {"method", "weights"}
    tab.method.value = "slerp"
    assert shown(tab) == {"method", "t"} and "needs t" in refusal(tab)

    tab.settings.show({"method": "ties", "t": 0.5, "density": 0.5, "weights": [2, 1], "normalize": False})
    assert shown(tab) == {"method", "weights", "density", "normalize", "scale"}
    assert "“Base”" in refusal(tab) and tab.writer.button.disabled
    tab.form.fields["base"].value = "base.safetensors"
    assert not refusal(tab)
    tab.writer.button.click()
    tab.writer.idle.wait()
    assert "ckptlab-success" in tab.writer.notice.value
    assert load_file("out/model.safetensors")["w"].tolist() == [9, 4]

    exec(tab.code.source.replace("'out'", "'again'"), {})
    assert load_file("again/model.safetensors")["w"].tolist() == [9, 4]
