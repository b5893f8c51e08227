"""Every sample, through every tab and action: no error is unexpected, and what is offered can be done."""

import re

import pytest

from ckptlab import bundled
from ckptlab.api import options
from ckptlab.basics.options import options_of
from ckptlab.core.hints import Hints
from ckptlab.pipeline.merge import merge_options

SAMPLES = list(bundled.samples())
HINTS = {one.name for one in options_of(Hints)}
DECLARED = [*merge_options(), *options.RESHAPE_OPTIONS, *options.STEP_SETTINGS, *options.LAYOUTS_OPTIONS]
TITLES = {one.name: one.title for one in DECLARED}
# As a message asks for an option: `--flag`, `give top_k`, or `pass base=...`.
ASKED = re.compile(r"(?<![\w-])--([a-z-]+)|\b(?:[Gg]ive|[Pp]ass|[Ss]et) (?:the hint )?([a-z]+_\w+|[a-z]+(?==))")

# Counts the messages to the kernel that it has not finished with, so that a step ends when its work does.
LISTEN = """{
  const text = (data) => (typeof data === "string" ? data : new TextDecoder().decode(data.slice(0, 2000)));
  const ids = (words) => [...words.matchAll(/"msg_id": ?"([^"]+)"/g)].map((found) => found[1]);
  const [send, heard] = [WebSocket.prototype.send, new WeakSet()];
  window.unanswered = new Set();
  WebSocket.prototype.send = function (data) {
    if (!heard.has(this)) heard.add(this) && this.addEventListener("message", ({ data }) => {
      if (/"execution_state": ?"idle"/.test(text(data))) ids(text(data)).forEach((id) => unanswered.delete(id));
    });
    if (text(data).includes('"comm_msg"')) unanswered.add(ids(text(data))[0]);
    return send.call(this, data);
  };
}"""
SETTLE = """async (app) => {
  const shown = (selector) => [...app.querySelectorAll(selector)].filter((one) => one.offsetParent);
  for (let calm = 0, end = Date.now() + 60000; calm < 3; ) {
    if (Date.now() > end) throw new Error(`Still busy: ${app.innerText}`);
    await new Promise((resume) => setTimeout(resume, 10));
    const isReady = !unanswered.size && shown(".ckptlab-tab .ckptlab-code").length;
    calm = isReady && !shown(".ckptlab-stale, .ckptlab-busy").length ? calm + 1 : 0;
  }
  const texts = (selector) => shown(selector).map((one) => one.innerText);
  return {
    errors: texts("[role=alert]"),
    messages: texts(".ckptlab-notice, .ckptlab-notes li, .ckptlab-caption, td[data-column=message]"),
    boxes: [...shown(".ckptlab-tab")[0].querySelectorAll("label")].map((one) => one.textContent.trim()),
    marked: shown(".ckptlab-marked").length,
  };
}"""


class Walker:
    def __init__(self, app):
        self.app, self.faults = app, []

    def shown(self, selector):
        return self.app.locator(f"{selector}:visible")

    def button(self, name):
        return self.shown(f'button.jupyter-button:text-is("{name}")')

    def look(self, step, may_refuse=False):
        """Wait for the page to settle, and note what is wrong with it."""
        self.seen = seen = self.app.evaluate(SETTLE)
        wrong = [text for text in seen["errors"] if not may_refuse or text.startswith("Unexpected")]
        for text in seen["messages"]:
            for flag, name in ASKED.findall(text):
                is_our_flag = flag.replace("-", "_") in {*TITLES, "overwrite", "hint"}  # not one of Megatron's
                if is_our_flag or (name and name not in HINTS and TITLES.get(name) not in seen["boxes"]):
                    wrong.append(f"no box for {flag or name}: {text}")
        self.faults += [f"{step}: {text}" for text in wrong]

    def click(self, target, step, may_refuse=False):
        target.click()
        self.look(step, may_refuse)

    def press(self, name, may_refuse=False):
        self.click(self.button(name), name, may_refuse)

    def choose(self, label, index, may_refuse=False):
        menu = self.shown(".widget-dropdown").filter(has_text=re.compile(f"^{label}")).locator("select")
        menu.select_option(index=index % menu.locator("option").count())
        self.look(f"{label} {menu.input_value()}", may_refuse)

    def pick(self):
        self.click(self.shown(".ckptlab-tab .ckptlab-pickable").first, "a row")

    def tab(self, title, may_refuse=False):
        self.click(self.shown(f'.lm-TabBar-tab:has-text("{title}")'), title, may_refuse)

    def switches(self, may_refuse=False):
        others = self.shown(".ckptlab-switch button:not(.mod-active)").all_inner_texts()
        for name in others:
            self.click(self.shown(".ckptlab-switch button").filter(has_text=name), name, may_refuse)

    def write(self, name):
        """Click a job's button if it is enabled. It must then write something, and not offer to write over that."""
        if is_enabled := self.button(name).is_enabled():
            self.press(name)
            if not self.shown(".ckptlab-status .ckptlab-success").count():
                self.faults.append(f"{name} did not succeed: {self.shown('.ckptlab-status').all_inner_texts()}")
            if name != "Deep check" and self.button(name).is_enabled():
                self.faults.append(f"{name} is offered again onto its own output")
        elif not self.seen["errors"]:
            self.faults.append(f"{name} is disabled, and nothing says why")
        return is_enabled

    def fill(self, label, text, may_refuse=False):
        self.shown(".widget-text").filter(has_text=re.compile(f"^{label}$")).locator("input").fill(str(text))
        self.app.page.keyboard.press("Tab")
        self.look(f"{label} {text}", may_refuse)


@pytest.fixture(scope="module")
def lasting_page(lasting_page):
    lasting_page.add_init_script(LISTEN)
    lasting_page.set_viewport_size({"width": 1366, "height": 768})
    return lasting_page


@pytest.mark.exhaustive
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_walk_through_a_sample(app, sample, tmp_path):
    """The entries of a long list take turns over the samples."""
    walk, turn = Walker(app), SAMPLES.index(sample)
    walk.tab("Overview")
    app.get_by_role("combobox", name="Sample").select_option(label=sample)
    walk.shown(".ckptlab-tab .ckptlab-code").filter(has_text=re.compile(rf"/{sample}['/]")).wait_for()
    walk.look("Open")
    walk.switches()

    for title in ("Tensors", "Ranks"):
        walk.tab(title)
        walk.switches()
        walk.pick()

    walk.tab("Traffic")
    walk.choose("Stack by", turn)
    if turn == 0:  # the programs are the same beside every sample
        walk.switches()
        walk.press("Read")
        for name in ("Owners", "Check", "Fused"):
            walk.press(name)

    walk.tab("Reshape", may_refuse=True)
    walk.write("Write")
    walk.press("Suggest layouts", may_refuse=True)
    walk.fill("Folder", tmp_path / "advised", may_refuse=True)
    walk.pick()
    if not walk.write("Write"):
        walk.faults.append(f"The advisor's first choice cannot be written: {walk.seen['errors']}")
    walk.switches()
    walk.fill("Folder", tmp_path / "converted")
    walk.choose("Format", turn, may_refuse=True)
    walk.write("Write")

    walk.tab("Merge")
    walk.fill("Folder", tmp_path / "merged")
    walk.write("Merge")
    walk.fill("Folder", tmp_path / "exported")
    walk.choose("Format", 1, may_refuse=True)
    if not walk.write("Merge") and not walk.seen["marked"]:  # it may ask for what the files do not say, at a box
        walk.faults += walk.seen["errors"]
    walk.fill("Folder", tmp_path / "merged", may_refuse=True)
    walk.choose("Format", 0, may_refuse=True)  # the choice is kept from one checkpoint to the next
    if walk.write("Merge") or not walk.seen["marked"]:
        walk.faults.append("Merge onto an earlier output is offered, or its tick is not marked")

    walk.tab("Health")
    walk.write("Deep check")
    walk.fill("Other checkpoint", tmp_path / "merged")
    walk.press("Compare")

    for drawer in ("Browse", "Hints", "Report"):
        walk.press(drawer)
    walk.choose("Kind", turn)
    walk.write("Export")
    walk.press("Report")
    assert not walk.faults, "\n".join(walk.faults)
