"""One server and one page. Each test opens its own checkpoint, and waits only on what the kernel drew."""

import json
import re
import shutil
import signal
import socket
import struct
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
import torch
from driving import box, button, column, enter, expect_bars, plot, show_tab, shown
from playwright.sync_api import expect
from safetensors.torch import load_file, save_file

import ckptlab
from ckptlab import bundled

SAMPLES = bundled.samples()


def test_overview(app, visit):
    visit("deepspeed-zero3")
    expect(app.locator(".ckptlab-header")).to_contain_text("dp=4 ZeRO-3")
    expect(app.locator(".ckptlab-header")).to_contain_text("no faults")
    show_tab(app, "Overview", "ck.plot.treemap()")
    expect(plot(app, "The model").locator("text.slicetext", has_text="embedding")).to_be_visible()
    expect(plot(app, "Where the disk went").locator(".ytick", has_text="Masters")).to_be_visible()
    expect(column(app, "setting").filter(has_text="global_steps")).to_be_visible()
    button(app, "Optimizer groups").click()
    expect(column(app, "lr").first).to_be_visible()
    expect(shown(app, ".ckptlab-code")).to_contain_text("ck.optimizer_groups")
    button(app, "Copy").click()
    expect(button(app, "Copied")).to_be_visible()


def test_tensors(app, visit):
    visit("deepspeed-zero3")
    show_tab(app, "Tensors", "ck.tensors")
    button(app, "Next page").click()
    expect(shown(app, ".ckptlab-rows")).to_contain_text("13 to 24")
    app.get_by_role("searchbox").fill("q_proj master")
    expect(shown(app, ".ckptlab-rows")).to_contain_text("1 to 2 of 2 (filtered")
    button(app, "name").click()
    shown(app, 'th[aria-sort="ascending"] button').press("Enter")
    expect(column(app, "name").first).to_have_text("model.layers.1.self_attn.q_proj.weight")
    column(app, "name").first.click()
    expect(plot(app, "is cut").locator(".bartext", has_text="rank 3")).to_be_visible()
    expect(shown(shown(app, ".ckptlab-plot").filter(has_text="deviation"), ".point path").first).to_be_visible()
    expect(column(app, "std")).to_have_text(re.compile(r"\d"))


def test_ranks(app, visit):
    visit("deepspeed-zero3")
    show_tab(app, "Ranks", "ck.ranks")
    bar = expect_bars(plot(app, "Bytes saved"), 4).nth(2)
    bar.hover(force=True)
    expect(shown(app, ".hovertext")).to_contain_text("Rank 2")
    bar.click(force=True)
    expect(column(app, "file").first).to_contain_text("rank_2_")
    button(app, "Held in training").click()
    expect(plot(app, "Bytes held").locator(".legendtext", has_text="gradient")).to_be_visible()


def test_traffic(app, visit):
    visit("deepspeed-zero3")
    show_tab(app, "Traffic", "ck.traffic(")
    expect(shown(app, ".legendtext").filter(has_text="reduce_scatter")).to_be_visible()
    expect(plot(app, "rank to rank").locator(".hm image")).to_be_visible()
    enter(app, "Data ranks", 6)
    expect_bars(plot(app, "Bytes sent"), 6)
    button(app, "Paddle programs").click()
    button(app, "Read").click()
    expect(plot(app, "message size").locator(".legendtext", has_text="broadcast")).to_be_visible()


def test_reshape(app, visit, lab):
    visit("deepspeed-zero3")
    show_tab(app, "Reshape", "ck.reshape(")
    expect(plot(app, "each old rank").locator(".hm image")).to_be_visible()
    app.locator(".widget-slider", has_text="Data parallel").get_by_role("slider").press("ArrowRight")
    expect_bars(plot(app, "before and after"), 5)
    button(app, "Write").click()
    out = lab.folder / "ckptlab-output" / "deepspeed-zero3-global_step3-dp5-zero3"
    expect(shown(app, ".ckptlab-success")).to_contain_text(str(out))
    assert ckptlab.open(out).topology.dp == 5
    enter(app, "GPUs", 7)
    shown(app, ".ckptlab-pickable").first.click()
    expect_bars(plot(app, "before and after"), 7)


def test_the_preview_is_of_what_is_written(app, visit, lab):
    visit("deepspeed-zero3")
    show_tab(app, "Reshape", "ck.reshape(")
    enter(app, "Data parallel", 10)
    expect_bars(plot(app, "before and after"), 10)
    expect(plot(app, "Bytes held")).to_contain_text("all fit")
    button(app, "Write").click()
    expect(shown(app, ".ckptlab-tab .ckptlab-success")).to_contain_text("dp=10")
    assert ckptlab.open(lab.folder / "ckptlab-output/deepspeed-zero3-global_step3-dp10-zero3").topology.dp == 10
    enter(app, "ZeRO stage", 1)
    enter(app, "Pipeline parallel", 2)
    expect(shown(app, ".ckptlab-error")).to_contain_text("needs layer files")
    expect(button(app, "Write")).to_be_disabled()
    expect(shown(app, ".ckptlab-tab .ckptlab-success")).to_have_count(0)
    box(app, "Format", "combobox").select_option(label="universal")
    expect_bars(plot(app, "before and after"), 20)
    expect(button(app, "Write")).to_be_enabled()


def test_the_advisors_first_choice_is_written(app, visit):
    visit("megatron-dist")
    show_tab(app, "Reshape", "ck.reshape(")
    enter(app, "Sequence length", 8192)
    enter(app, "GPUs", 8)
    shown(app, ".ckptlab-pickable").first.click()
    expect_bars(plot(app, "Bytes held"), 8)
    button(app, "Write").click()
    expect(shown(app, ".ckptlab-tab .ckptlab-success")).to_contain_text("as megatron-dist")


def test_a_traffic_setting_that_does_not_apply_is_disabled_or_says_so(app, visit):
    visit("dcp-fsdp2")
    show_tab(app, "Traffic", "ck.traffic(")
    expect(box(app, "Quantized weights", "combobox")).to_be_disabled()
    visit("deepspeed-zero3")
    expect(box(app, "Data ranks")).to_have_attribute("placeholder", "as saved: 4")
    expect(box(app, "ZeRO stage", "combobox").locator("option:checked")).to_have_text("as saved: 3")
    enter(app, "hpZ group size", 3)
    expect(shown(app, ".ckptlab-tab .ckptlab-warning")).to_contain_text(
        "“hpZ group size: 3” does not divide the 4 data ranks"
    )


def test_merge_and_the_report(app, visit, lab):
    source = visit("deepspeed-zero3")
    show_tab(app, "Merge", "ck.merge(")
    app.get_by_role("combobox", name="Data type").select_option(label="bfloat16")
    expect(shown(app, ".ckptlab-code")).to_contain_text("dtype='bf16'")
    button(app, "Merge").click()
    out = lab.folder / "ckptlab-output" / "deepspeed-zero3-global_step3-merged"
    expect(shown(app, ".ckptlab-success")).to_contain_text(str(out))
    merged = load_file(out / "model.safetensors")
    assert set(merged) == set(source.state_dict())
    assert all(torch.equal(tensor, source.tensor(name).bfloat16()) for name, tensor in merged.items())
    app.locator(".ckptlab-header button", has_text="Report").click()
    button(app, "Export").click()
    expect(shown(app, ".ckptlab-header .ckptlab-success")).to_contain_text("global_step3-report.html")


def test_health_and_a_tensor_named_in_html(app, visit, tmp_path):
    name = "<img src=x><b>bold</b>"
    for file, last in (("bad", torch.nan), ("good", 2)):
        (tmp_path / file).mkdir()
        save_file({name: torch.tensor([1.0, last])}, tmp_path / file / "model.safetensors")
    visit(tmp_path / "bad")
    show_tab(app, "Health", "ck.check()")
    expect(app.get_by_text("No fault was found in the headers.")).to_be_visible()
    button(app, "Deep check").click()
    expect(column(app, "name").first).to_have_text(name)
    enter(app, "Other checkpoint", tmp_path / "good")
    expect(column(app, "kind")).to_have_text("changed")
    show_tab(app, "Tensors", "ck.tensors")
    column(app, "name").click()
    expect(plot(app, "is cut")).to_contain_text(name)
    expect(shown(app, ".ckptlab-card .js-plotly-plot")).to_have_count(2)
    expect(app.locator("img, b:text-is('bold')")).to_have_count(0)


@pytest.fixture
def hollow(tmp_path):
    count, size = 100, 10**10  # a hole of a terabyte, which no check ends reading
    entry = {"dtype": "F16", "shape": [size // 2]}
    header = json.dumps({f"w{n}": entry | {"data_offsets": [n * size, (n + 1) * size]} for n in range(count)}).encode()
    with (path := tmp_path / "hollow.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + count * size)
    yield path
    path.unlink()


def test_a_cancelled_job(app, visit, hollow):
    visit(hollow)
    show_tab(app, "Health", "ck.check()")
    button(app, "Deep check").click()
    expect(app.get_by_text("of 1 TB")).to_be_visible()
    button(app, "Cancel").click()
    expect(shown(app, ".ckptlab-info")).to_contain_text("Cancelled")
    expect(button(app, "Deep check")).to_be_enabled()


def test_a_wrong_path_a_damaged_checkpoint_and_the_folder_browser(app, tmp_path):
    enter(app, "Path", "no/such/<i>run")
    expect(app.get_by_role("alert")).to_contain_text("no/such/<i>run")
    expect(shown(app, ".ckptlab-facts")).to_have_count(0)
    expect(app.get_by_role("tab")).to_have_count(0)

    shutil.copytree(SAMPLES["deepspeed-zero3"], tmp_path / "sound")
    lost = next(shutil.copytree(SAMPLES["deepspeed-zero2"], tmp_path / "hurt").rglob("*pp_rank_1_*optim_states.pt"))
    lost.unlink()
    enter(app, "Path", tmp_path / "hurt")
    expect(app.get_by_role("alert")).to_contain_text(lost.name)
    expect(column(app, "severity").first).to_have_text("error")

    app.locator(".ckptlab-header button", has_text="Browse").click()
    expect(column(app, "verdict")).to_have_text(["error"])
    button(app, "Up").click()
    expect(column(app, "verdict")).to_have_text(["error", "good"])
    column(app, "checkpoint").last.click()
    expect(shown(app, ".ckptlab-facts").first).to_contain_text("ZeRO-3")


@pytest.fixture
def laptop(app):
    size = app.page.viewport_size
    app.page.set_viewport_size({"width": 1366, "height": 768})
    yield
    app.page.set_viewport_size(size)


def test_the_run_tab_leads_from_the_timeline_to_a_layer_and_to_a_comparison(app, visit):
    tab = app.get_by_role("tab", name="Run")
    visit("hf-sharded")
    expect(tab).to_be_hidden()
    visit(bundled.run())
    tab.click()
    timeline = plot(app, "by layer")
    expect(timeline.locator(".annotation", has_text="Go back to step 50")).to_be_visible()
    expect(timeline.locator(".annotation", has_text="Went wrong: step 60, layer 2")).to_be_visible()
    expect(timeline.locator(".js-line").first).to_be_visible()
    expect(timeline.locator(".textpoint text")).to_have_count(7 * 6)  # the first of eight steps has no update
    expect(app.locator(".ckptlab-header")).to_contain_text("ruled out")

    suspect = timeline.locator(".shapelayer path").first
    suspect.hover(force=True)
    expect(shown(app, ".hovertext")).to_contain_text("Step 60")
    suspect.click(force=True)
    expect(shown(app, ".ckptlab-code")).to_contain_text("checkpoint-60")
    expect(shown(app, ".ckptlab-code")).to_contain_text("histogram('model.layers.2.mlp.down_proj.weight'")
    expect(app.get_by_role("searchbox")).to_have_value("layer=2")

    tab.click()
    for step in (50, 60):
        app.get_by_role("checkbox", name=f"Tick step {step}").check()
    button(app, "Compare").click()
    expect(plot(app, "Change by layer").locator(".hm image").first).to_be_visible()


def test_the_run_tab_is_the_only_tab_when_the_newest_step_is_damaged(app, tmp_path):
    run = shutil.copytree(bundled.run(), tmp_path / "run", copy_function=shutil.copyfile)
    (run / "checkpoint-80/model.safetensors").write_bytes(b"")
    enter(app, "Path", run)
    expect(app.get_by_text(f"Restart from {run}/checkpoint-50")).to_be_visible()
    expect(app.get_by_role("tab")).to_have_text(["Run"])
    expect(column(app, "verdict").first).to_have_text("error")
    button(app, "Open step 50").click()
    expect(shown(app, ".ckptlab-code")).to_contain_text(f"{run}/checkpoint-50")
    expect(app.get_by_role("tab", name="Merge")).to_be_visible()


def test_on_a_laptop_typing_is_understood_and_results_are_in_view(app, visit, laptop, tmp_path):
    visit("deepspeed-zero2")
    enter(app, "Path", f'"{SAMPLES["hf-sharded"] / "config.json"}"')
    expect(shown(app, ".ckptlab-tab .ckptlab-code")).to_contain_text("hf-sharded')")
    run = visit("deepspeed-zero3")
    show_tab(app, "Tensors", "ck.tensors")
    button(app, "Shards").click()
    expect(column(app, "rank").first).to_be_visible()
    app.get_by_role("searchbox").fill("exp_avg 1")
    count = len(run.shards.query("state == 'exp_avg' and rank == 1"))
    expect(shown(app, ".ckptlab-rows")).to_contain_text(f"of {count} (filtered")
    column(app, "name").first.click()
    expect(plot(app, "is cut").locator(".ckptlab-chart")).to_be_in_viewport(ratio=0.95)
    button(app, "Whole tensors").click()

    show_tab(app, "Merge", "ck.merge(")
    app.get_by_role("textbox", name="Folder", exact=True).fill(f"'{tmp_path / 'out'}'")
    enter(app, "Shard size", 5)
    expect(shown(app, ".ckptlab-tab .ckptlab-success")).to_be_in_viewport(ratio=0.95)
    assert [file.name for file in (tmp_path / "out").glob("*.safetensors")] == ["model.safetensors"]

    next((tmp_path / "deepspeed-zero3").rglob("*pp_rank_1_*optim_states.pt")).unlink()
    enter(app, "Path", tmp_path / "deepspeed-zero3")
    message, file = (column(app, name).first.bounding_box()["width"] for name in ("message", "file"))
    assert message > 2 * file


def test_an_error_opens_the_box_that_it_asks_for(app, visit, laptop, tmp_path):
    visit("deepspeed-zero3-lora")
    show_tab(app, "Merge", "ck.merge(")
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


def test_deep_errors_reach_the_header_and_merge_asks_first(app, visit, laptop, tmp_path):
    save_file({"w": torch.tensor([1, torch.nan])}, tmp_path / "diverged.safetensors")
    visit(tmp_path / "diverged.safetensors")
    show_tab(app, "Health", "ck.check()")
    expect(app.locator(".ckptlab-header")).to_contain_text("headers only")
    button(app, "Deep check").click()
    expect(app.locator('.ckptlab-header dd[data-mark="error"]')).to_have_text("1 error")
    app.get_by_role("tab", name="Merge").click()
    enter(app, "Folder", tmp_path / "merged")
    expect(app.locator(".ckptlab-warning:visible")).to_contain_text("The deep check found 1 error")
    assert not (tmp_path / "merged").exists()
    button(app, "Merge anyway").click()
    expect(app.locator(".ckptlab-warning:visible").first).to_contain_text("Wrote")


def test_the_python_of_a_tab_draws_it_in_a_cell(app, visit):
    visit("deepspeed-zero2")
    show_tab(app, "Overview", "ck.plot.treemap()")
    button(app, "Saved settings").click()
    expect(code := shown(app, ".ckptlab-code pre")).to_contain_text("ck.settings")
    source, page = code.inner_text(), app.page
    page.locator(".jp-Notebook-footer").click()
    cell = page.locator(".jp-CodeCell").last
    cell.locator(".cm-content").fill(source)
    page.keyboard.press("Control+Enter")
    expect(cell.locator(".treemap .slice").first).to_be_attached()
    expect(cell.locator(".ytick", has_text="Masters")).to_be_attached()
    expect(cell.locator("table.dataframe")).to_contain_text("config.architectures")
    page.keyboard.type("dd")  # deletes the cell


def test_plots_follow_the_theme(app, visit):
    visit("deepspeed-zero2")
    show_tab(app, "Overview", "ck.plot.treemap()")
    app.page.get_by_role("menuitem", name="Settings", exact=True).click()
    for item in ("Theme", "JupyterLab Dark"):
        app.page.locator(".lm-Menu").get_by_text(item, exact=True).click()
    expect(shown(app, ".legendtext").first).to_have_css("fill", "rgb(255, 255, 255)")


def test_a_job_stays_in_view_when_another_path_fails_to_open(app, visit, laptop, hollow, tmp_path):
    visit(hollow)
    show_tab(app, "Health", "ck.check()")
    button(app, "Deep check").click()
    expect(app.get_by_text("of 1 TB")).to_be_visible()
    enter(app, "Path", "nowhere")
    expect(app.get_by_role("alert")).to_contain_text("nowhere")
    strip = app.locator(".ckptlab-jobs:visible")
    expect(strip).to_contain_text("of 1 TB")
    button(strip, "Cancel").click()
    expect(strip).to_contain_text("Cancelled")
    torch.save({"first": {"w": torch.ones(2)}, "second": {"w": torch.zeros(2)}}, tmp_path / "two.pt")
    app.locator(".ckptlab-header button", has_text="Hints").click()
    box(app, "Path").fill(str(tmp_path / "two.pt"))
    enter(app, "Weights key", "second")
    expect(app.locator(".ckptlab-header")).to_contain_text("weights_key='second'")
    button(strip, "Dismiss").click()
    expect(strip).to_have_count(0)


def test_the_server_is_behind_a_token_and_stops_cleanly(app, lab):
    """Last, as it ends the server that the others use."""
    app.page.close()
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
