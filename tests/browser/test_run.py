"""The Run tab and the incident report, in a browser."""

import shutil

from driving import button, column, enter, plot, shown
from playwright.sync_api import expect

import ckptlab
from ckptlab import bundled


def test_from_the_timeline_to_a_layer_and_to_a_comparison(app, visit):
    tab = app.get_by_role("tab", name="Run")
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


def test_it_is_the_only_tab_when_the_newest_step_is_damaged(app, tmp_path):
    run = shutil.copytree(bundled.run(), tmp_path / "run", copy_function=shutil.copyfile)
    (run / "checkpoint-80/model.safetensors").write_bytes(b"")
    enter(app, "Path", run)
    expect(app.get_by_text(f"Restart from {run}/checkpoint-50")).to_be_visible()
    expect(app.get_by_role("tab")).to_have_text(["Run"])
    expect(column(app, "verdict").first).to_have_text("error")
    button(app, "Open step 50").click()
    expect(shown(app, ".ckptlab-code")).to_contain_text(f"{run}/checkpoint-50")
    expect(app.get_by_role("tab", name="Merge")).to_be_visible()


def test_the_incident_report_draws_its_timeline_offline(page, tmp_path):
    page.goto(ckptlab.open_run(bundled.run()).report(tmp_path / "incident.html", progress=False).as_uri())
    expect(page.locator(".conclusion")).to_contain_text("Go back to step 50")
    expect(page.locator("figure .hm image").first).to_be_visible()
    expect(page.locator("figure .annotation", has_text="Went wrong: step 60").first).to_be_visible()
