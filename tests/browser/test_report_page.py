import torch
from playwright.sync_api import expect
from safetensors.torch import save_file

import ckptlab
from ckptlab import bundled


def test_the_report_draws_its_plots_offline(page, tmp_path):
    checkpoint = ckptlab.open(bundled.samples()["deepspeed-3d-gpt"])
    page.goto(checkpoint.report(tmp_path / "report.html").as_uri())
    sizes, _, memory, traffic = page.locator("figure").all()
    for figure in (sizes, memory, traffic):
        expect(figure.locator(".bars").first.locator(".point path")).to_have_count(8)
        expect(figure.locator(".point path").first).to_be_visible()
    expect(traffic.locator(".legend")).to_contain_text("send")


def test_a_tensor_named_in_html_stays_text(page, tmp_path):
    name = "</script><img src=x><b>bold</b>"
    save_file({name: torch.ones(2)}, tmp_path / "model.safetensors")
    page.goto(ckptlab.open(tmp_path / "model.safetensors").report(tmp_path / "report.html").as_uri())
    page.locator("#tensors summary").click()
    expect(page.locator("#tensors td").first).to_have_text(name)
    expect(page.locator("img")).to_have_count(0)


def test_the_incident_report_draws_its_timeline_offline(page, tmp_path):
    page.goto(ckptlab.open_run(bundled.run()).report(tmp_path / "incident.html", progress=False).as_uri())
    expect(page.locator(".conclusion")).to_contain_text("Go back to step 50")
    expect(page.locator("figure .hm image").first).to_be_visible()
    expect(page.locator("figure .annotation", has_text="Went wrong: step 60").first).to_be_visible()
