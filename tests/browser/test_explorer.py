import re
import signal
import socket
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import load_file

import ckptlab
from ckptlab import bundled

SAMPLES = bundled.samples()


def show_tab(page, title):
    page.locator(".ckptlab").get_by_role("tab", name=title).click()


def expect_bars(page, count):
    """Of the first series in the first plot on show. They must have a height: a blank chart has its elements too."""
    bars = page.locator(".js-plotly-plot:visible .bars").first.locator(".point path")
    expect(bars).to_have_count(count)
    expect(bars.first).to_be_visible()


def choose_from_menu(page, menu, *items):
    page.get_by_role("menuitem", name=menu, exact=True).click()
    for item in items:
        page.locator(".lm-Menu").get_by_text(item, exact=True).click()


def test_the_notebook_runs_from_a_sample_to_a_merged_file(page, start_lab):
    with start_lab() as lab:
        page.goto(lab.url)
        expect_bars(page, 8)
        choose_from_menu(page, "Run", "Run All Cells")
        expect(page.locator(".jp-InputPrompt").first).to_have_text("[2]:")
        expect_bars(page, 8)

        page.get_by_label("Sample").select_option(label="deepspeed-zero3")
        expect(page.locator(".ckptlab-facts")).to_contain_text("ZeRO")
        expect_bars(page, 4)
        show_tab(page, "Traffic")
        expect(page.locator(".legendtext:visible", has_text="reduce_scatter")).to_be_visible()
        expect_bars(page, 4)

        show_tab(page, "Tensors")
        page.get_by_role("searchbox").fill("norm.weight master")
        expect(page.locator(".ckptlab-rows:visible")).to_contain_text("filtered from")
        page.get_by_role("button", name="name", exact=True).click()
        expect(page.locator(".ckptlab td:visible").first).to_have_text("model.layers.0.input_layernorm.weight")

        show_tab(page, "Reshape")
        expect(page.locator(".hm image")).to_be_visible()
        page.locator(".widget-slider", has_text="Data parallel").get_by_role("slider").press("ArrowRight")
        expect_bars(page, 5)

        show_tab(page, "Merge")
        page.get_by_role("button", name="Merge").click()
        out = lab.folder / "ckptlab-output" / "deepspeed-zero3-global_step3-merged"
        expect(page.locator(".ckptlab-success")).to_contain_text(str(out))
        source, merged = ckptlab.open(SAMPLES["deepspeed-zero3"]), load_file(out / "model.safetensors")
        assert set(merged) == set(source.state_dict())
        assert all(torch.equal(tensor, source.tensor(name)) for name, tensor in merged.items())

        # These files give no ZeRO stage, so its slider gains a stop.
        page.get_by_label("Sample").select_option(label="hf-sharded")
        show_tab(page, "Reshape")
        stage = page.locator(".widget-slider", has_text="ZeRO stage")
        expect(stage).to_contain_text("unset")
        stage.get_by_role("slider").press("End")
        expect(stage.locator(".widget-readout")).to_have_text("3")

        page.get_by_label("Path", exact=True).fill("no/such/<i>run")
        page.get_by_label("Path", exact=True).press("Enter")
        expect(page.locator(".ckptlab").get_by_role("alert")).to_contain_text("no/such/<i>run")
        expect(page.locator(".ckptlab-facts")).to_have_count(0)


def test_lab_lands_live_on_its_path_behind_a_token_and_stops_cleanly(page, start_lab):
    with start_lab(SAMPLES["deepspeed-zero3-lora"]) as lab:
        page.goto(lab.url)
        expect_bars(page, 3)
        show_tab(page, "Files")  # only a live kernel can fill this tab
        expect(page.get_by_role("cell", name=re.compile("optim_states")).first).to_be_visible()

        show_tab(page, "Ranks")
        choose_from_menu(page, "Settings", "Theme", "JupyterLab Dark")
        expect(page.locator(".gtitle:visible")).to_have_css("fill", "rgb(255, 255, 255)")
        page.close()

        address = urlsplit(lab.url)
        assert address.hostname == "127.0.0.1"
        assert f"ssh -N -L {address.port}:127.0.0.1:{address.port}" in lab.printed
        without_token = HTTPConnection(address.hostname, address.port)
        without_token.request("GET", "/api/contents")
        assert without_token.getresponse().status == 403
        without_token.close()

        lab.process.send_signal(signal.SIGTERM)
        assert lab.process.wait() == 0
        assert not list(lab.runtime.glob("*.json")), "a server or a kernel was left behind"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((address.hostname, address.port))
