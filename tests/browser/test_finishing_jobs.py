"""In the browser: a job can be finished from the screen, verdicts are true, and nothing running is lost."""

import json
import struct

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import load_file, save_file

from ckptlab import bundled

# On a loaded machine anywidget's 2 s timer fires. The explorer recovers, but anywidget logs a page error.
PATIENT_TIMERS = "{ const old = AbortSignal.timeout; AbortSignal.timeout = (ms) => old.call(AbortSignal, ms * 60) }"


@pytest.fixture(scope="module")
def app(start_lab, lasting_page):
    with start_lab(bundled.samples()["deepspeed-zero3-lora"]) as lab:
        lasting_page.set_viewport_size({"width": 1366, "height": 768})
        lasting_page.add_init_script(PATIENT_TIMERS)
        lasting_page.goto(lab.url)
        app = lasting_page.locator(".ckptlab-explorer")
        expect(app.locator(".ckptlab-code:visible")).to_contain_text("deepspeed-zero3-lora")
        yield app
        lasting_page.close()


def box(app, label):
    return app.get_by_role("textbox", name=label, exact=True)


def enter(app, label, text):
    box(app, label).fill(str(text))
    box(app, label).press("Enter")


def click(app, name):
    app.get_by_role("button", name=name, exact=True).click()


def visit(app, path, tab):
    enter(app, "Path", path)
    app.get_by_role("tab", name=tab).click()
    expect(app.locator(".ckptlab-tab .ckptlab-code:visible")).to_contain_text(str(path))


def test_an_error_opens_the_box_that_it_asks_for(app, tmp_path):
    app.get_by_role("tab", name="Merge").click()
    app.get_by_role("combobox", name="LoRA").select_option(label="fold in")
    expect(box(app, "Adapter config")).to_be_hidden()
    enter(app, "Folder", tmp_path / "folded")
    expect(app.get_by_role("alert")).to_contain_text("“Adapter config: {'lora_alpha': 16}”")
    expect(box(app, "Adapter config")).not_to_have_css("box-shadow", "none")
    box(app, "Adapter config").fill("{'lora_alpha':")
    app.get_by_role("combobox", name="LoRA").select_option(label="leave as saved")  # the mark goes during the typing
    expect(box(app, "Adapter config")).to_have_css("box-shadow", "none")
    expect(box(app, "Adapter config")).to_have_value("{'lora_alpha':")
    app.get_by_role("combobox", name="LoRA").select_option(label="fold in")
    enter(app, "Adapter config", "{'lora_alpha': 16}")
    expect(app.locator(".ckptlab-success:visible")).to_contain_text("folded")
    assert not any("lora" in name for name in load_file(tmp_path / "folded" / "model.safetensors"))


def test_deep_errors_reach_the_header_and_merge_asks_first(app, tmp_path):
    save_file({"w": torch.tensor([1, torch.nan])}, tmp_path / "diverged.safetensors")
    visit(app, tmp_path / "diverged.safetensors", "Health")
    expect(app.locator(".ckptlab-header")).to_contain_text("headers only")
    click(app, "Deep check")
    expect(app.locator('.ckptlab-header dd[data-mark="error"]')).to_have_text("1 error")
    app.get_by_role("tab", name="Merge").click()
    enter(app, "Folder", tmp_path / "merged")
    expect(app.locator(".ckptlab-warning:visible")).to_contain_text("The deep check found 1 error")
    assert not (tmp_path / "merged").exists()
    click(app, "Merge anyway")
    expect(app.locator(".ckptlab-warning:visible").first).to_contain_text("Wrote")


def test_a_job_stays_in_view_when_another_path_fails_to_open(app, tmp_path):
    count, size = 100, 10**10  # a hole of a terabyte, which no check ends reading
    entry = {"dtype": "F16", "shape": [size // 2]}
    header = json.dumps({f"w{n}": entry | {"data_offsets": [n * size, (n + 1) * size]} for n in range(count)}).encode()
    with (hollow := tmp_path / "hollow.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + count * size)
    visit(app, hollow, "Health")
    click(app, "Deep check")
    expect(app.get_by_text("of 1 TB")).to_be_visible()
    enter(app, "Path", "nowhere")
    expect(app.get_by_role("alert")).to_contain_text("nowhere")
    strip = app.locator(".ckptlab-jobs:visible")
    expect(strip).to_contain_text("of 1 TB")
    click(strip, "Cancel")
    expect(strip).to_contain_text("Cancelled")
    torch.save({"first": {"w": torch.ones(2)}, "second": {"w": torch.zeros(2)}}, tmp_path / "two.pt")
    app.locator(".ckptlab-header button", has_text="Hints").click()
    box(app, "Path").fill(str(tmp_path / "two.pt"))
    enter(app, "Weights key", "second")
    expect(app.locator(".ckptlab-header")).to_contain_text("weights_key='second'")
    click(strip, "Dismiss")
    expect(strip).to_have_count(0)
    hollow.unlink()
