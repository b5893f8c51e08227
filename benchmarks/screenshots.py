"""Remake the manual's screenshots. With --all, take every tab in both themes, at 1,024 ranks, and narrow."""

import argparse
import tempfile
from pathlib import Path

from live import choose, hollow_70b, live_explorer, settle, show_tab, slider
from playwright.sync_api import Locator

from ckptlab import bundled

IMAGES = Path(__file__).parent.parent / "docs" / "images"
TABS = ("Overview", "Tensors", "Ranks", "Traffic", "Reshape", "Merge", "Health")
MANUAL = {"Tensors": "tensors", "Reshape": "reshape"}
PAUSE_MS = 700  # for the kernel to hear of a click, and for plotly to draw
RENAME = """(app, places) => {
    const renamed = (text) => places.reduce((text, place) => text.replaceAll(place, "/runs"), text);
    const texts = document.createTreeWalker(app, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) texts.currentNode.data = renamed(texts.currentNode.data);
    for (const field of app.querySelectorAll("input[type=text]")) field.value = renamed(field.value);
    document.activeElement.blur();
}"""


class Camera:
    def __init__(self, app: Locator, out: Path, scratch: str) -> None:
        self.app, self.out = app, out
        self.places = [str(bundled.programs().parent), scratch]  # no path of this machine may show

    def take(self, name: str, above: Locator | None = None) -> None:
        """Take the whole explorer, or the part of it that lies `above` something."""
        self.app.page.mouse.move(0, 0)
        self.app.page.wait_for_timeout(PAUSE_MS)
        settle(self.app)
        self.app.page.wait_for_timeout(PAUSE_MS)
        self.app.evaluate(RENAME, self.places)
        if above is None:
            self.app.screenshot(path=self.out / f"{name}.png")
        else:
            box = self.app.bounding_box()
            clip = box | {"height": above.bounding_box()["y"] - box["y"]}
            self.app.page.screenshot(path=self.out / f"{name}.png", clip=clip)

    def tour(self, names: dict[str, str], use: bool = True, key: str = "ArrowLeft") -> None:
        for title, name in names.items():
            show_tab(self.app, title)
            if use and title in ("Tensors", "Ranks"):
                self.app.locator(".ckptlab-pickable:visible").nth(1).click()
            elif use and title == "Reshape":
                slider(self.app, "Data parallel").press(key)
            self.take(name)

    def run(self, name: str) -> None:
        choose(self.app, bundled.run())
        show_tab(self.app, "Run")
        self.app.get_by_text(f"Restart from {bundled.run()}").wait_for()
        self.take(name)

    def theme(self, name: str) -> None:
        self.app.page.get_by_role("menuitem", name="Settings", exact=True).click()
        for item in ("Theme", f"JupyterLab {name}"):
            self.app.page.locator(".lm-Menu").get_by_text(item, exact=True).click()
        self.app.page.locator(f'body[data-jp-theme-name="JupyterLab {name}"]').wait_for(state="attached")
        self.app.page.locator("#jupyterlab-splash").wait_for(state="detached")


def everything(camera: Camera, large: Path) -> None:
    def names(prefix: str) -> dict[str, str]:
        return {title: f"{prefix}-{title.lower()}" for title in TABS}

    app = camera.app
    choose(app, bundled.samples()["deepspeed-zero3"])
    camera.tour(names("light-4"))
    for drawer in ("Browse", "Hints", "Report"):
        app.locator(".ckptlab-header button", has_text=drawer).click()
        camera.take(f"light-{drawer.lower()}")
    camera.run("light-run")
    camera.theme("Dark")
    camera.run("dark-run")
    choose(app, large)
    camera.tour(names("dark-1024"))
    camera.theme("Light")
    camera.tour(names("light-1024"), use=False)
    camera.theme("Dark")
    choose(app, bundled.samples()["deepspeed-zero2"])
    camera.tour(names("dark-4"))
    app.page.set_viewport_size({"width": 720, "height": 2600})
    camera.tour(names("narrow"), use=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", type=Path, metavar="FOLDER", help="where to put them")
    parser.add_argument("--large", type=Path, help="the hollow checkpoint, if it is made already")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, live_explorer(Path(scratch)) as app:
        camera = Camera(app, args.all or IMAGES, scratch)
        if args.all:
            everything(camera, args.large or hollow_70b(Path(scratch)))
        else:
            camera.take("explorer", above=app.locator(".ckptlab-switch:visible"))  # short, for the README
            choose(app, bundled.samples()["deepspeed-zero3"])
            camera.tour(MANUAL, key="ArrowRight")
            camera.run("run")


if __name__ == "__main__":
    main()
