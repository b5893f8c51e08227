"""Ways to find and use the parts of the explorer in a browser."""

from playwright.sync_api import expect


def shown(app, selector):
    return app.locator(f"{selector}:visible")


def button(app, name):
    return app.get_by_role("button", name=name, exact=True)


def box(app, label, role="textbox"):
    return app.get_by_role(role, name=label, exact=True)


def column(app, name):
    return shown(app, f'td[data-column="{name}"]')


def plot(app, title):
    return shown(app, ".ckptlab-plot").filter(has=app.page.locator(".ckptlab-heading", has_text=title))


def enter(app, label, text):
    field = box(app, label)
    field.fill(str(text))
    field.press("Enter")


def show_tab(app, title, line):
    """`line` is part of the tab's Python."""
    app.get_by_role("tab", name=title).click()
    expect(shown(app, ".ckptlab-tab .ckptlab-code")).to_contain_text(line)
    expect(shown(app, ".ckptlab-stale")).to_have_count(0)


def expect_bars(chart, count):
    """Of the last series. They must have a height: a blank chart has its elements too."""
    bars = chart.locator(".bars").last.locator(".point path")
    expect(bars).to_have_count(count)
    expect(bars.first).to_be_visible()
    return bars
