"""In the browser, Reshape previews what it writes, and Traffic's settings count only where they apply."""

from driving import button, enter, expect_bars, plot, show_tab, shown
from playwright.sync_api import expect

import ckptlab


def box(app, label, role="textbox"):
    return app.get_by_role(role, name=label, exact=True)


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
