"""Real JupyterLab in headless Chromium. Steps wait for what they expect, never for a time."""

import json
import re

import pytest

import passlab
from tests.views import browser, samples

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

CELLS = [
    "import passlab\nfrom tests.views.samples import *\nmodel = layers()\nmodel",
    "explorer = passlab.view(model)\nexplorer",
    "manager = passlab.Manager('mine', [merge_relus, cancel_negations])\n"
    "timeline = passlab.view(manager.run(model))\ntimeline",
    "passlab.view(manager, model)",
    "passlab.compile(layers(1), dry_run=True)",
    "passlab.view(hostile())",
    "tanh_is_sigmoid.run(layers(1), verify=True)",
]


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as launched:
        yield launched


def box(view, key):
    return view.locator(f'.pl-box[data-key="{key}"]')


def explore(view):
    """Clicks, opens, searches and walks the graph of `samples.layers()`."""
    box(view, "n:/layer.0/MatMul_0").click()
    expect(view.locator(".pl-right")).to_contain_text("float32[4, 4]")
    view.page.keyboard.press("ArrowDown")
    expect(view.locator(".pl-right")).to_contain_text("/layer.0/Relu_1")
    box(view, "s:g:/layer.1").dblclick()
    expect(box(view, "g:/layer.2")).to_be_attached()
    view.get_by_role("searchbox").fill("tanh layer.9")
    expect(view.locator(".pl-hits")).to_contain_text("1 found")
    view.get_by_role("searchbox").press("Enter")
    found = box(view, "n:/layer.9/Tanh_5")
    expect(found).to_have_class(re.compile("pl-selected"))
    found.click(trial=True)  # It has been brought into sight.


def pan_and_zoom(view):
    graph, stage = view.locator(".pl-graph"), view.locator(".pl-main").bounding_box()
    before, mouse = graph.bounding_box(), view.page.mouse
    mouse.move(stage["x"] + 20, stage["y"] + stage["height"] / 2)
    mouse.down()
    mouse.move(stage["x"] + 70, stage["y"] + stage["height"] / 2)
    mouse.up()
    assert graph.bounding_box()["x"] == pytest.approx(before["x"] + 50, abs=1)
    view.get_by_role("button", name="Zoom in").click()
    assert graph.bounding_box()["width"] == pytest.approx(before["width"] * 1.25, abs=1)


def scrub(view):
    view.get_by_role("button", name="cancel_negations").click()
    expect(view.locator(".pl-top")).to_contain_text("removed 2 Neg1 of 12")
    view.get_by_role("button", name="Next").click()
    expect(view.locator(".pl-top")).to_contain_text("2 of 12")
    view.page.keyboard.press("Enter")  # The button was replaced, and has kept the focus.
    expect(view.locator(".pl-top")).to_contain_text("3 of 12")
    view.get_by_role("slider").fill("5")
    expect(view.locator(".pl-top")).to_contain_text("rewrite 5 of 24")
    expect(view.locator(".pl-added")).to_contain_text("+ Relu")


def is_drawn(image):
    expect(image).to_be_visible()
    return image.evaluate("image => image.decode().then(() => image.naturalWidth > 100)")


def test_a_notebook_from_running_to_reopening(chromium, tmp_path):
    browser.Notebook.write(tmp_path / "views.ipynb", CELLS)
    page, complaints = browser.watched_page(chromium)
    with browser.jupyterlab(tmp_path) as address:
        notebook = browser.Notebook(page, address("views.ipynb"))
        notebook.run_all()

        def view(position):
            shell = notebook.cell(position).locator(".pl-live")
            shell.scroll_into_view_if_needed()
            return shell

        expect(view(0)).to_contain_text("layer.1 … layer.11")
        expect(notebook.cell(0).locator(".pl-still")).to_be_hidden()

        explore(view(1))
        assert notebook.python("print(explorer.selection)") == "['/layer.9/Tanh_5']"
        notebook.python("explorer.selection = '/layer.4/Neg_3'")
        expect(view(1).locator(".pl-right")).to_contain_text("/layer.4/Neg_3")
        pan_and_zoom(view(1))

        scrub(view(2))
        assert notebook.python("print(timeline.selection)") == "5"

        view(3).get_by_role("checkbox", name="merge_relus").uncheck()
        expect(view(3)).to_contain_text("72 → 48 nodes (+12 against the first run)")
        assert notebook.python("print(manager.config.is_disabled(merge_relus))") == "True"
        notebook.python("manager.config.enable(merge_relus)")
        expect(view(3).get_by_role("checkbox", name="merge_relus")).to_be_checked()
        view(3).get_by_role("button", name="Run again").click()
        expect(view(3)).to_contain_text("72 → 36 nodes")

        view(4).get_by_role("button", name="Kernels").click()
        view(4).locator(".pl-left button").last.click()
        expect(view(4).locator(".pl-source")).to_contain_text("__global__")

        view(5).locator(".pl-box", has_text="Tanh").click()
        expect(view(5).locator(".pl-right")).to_contain_text("<img src=x onerror=alert(1)>")

        expect(notebook.cell(6)).to_contain_text("VerificationError")
        assert is_drawn(notebook.cell(6).locator(".pl-still img"))

        title = box(view(0), "t:x").locator("text").first
        light = title.evaluate("text => getComputedStyle(text).fill")
        notebook.command("apputils:change-theme", theme="JupyterLab Dark")
        expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
        assert title.evaluate("text => getComputedStyle(text).fill") != light

        notebook.save()
        assert not complaints
        notebook.shut_down()
        page.close()

        saved = json.loads((tmp_path / "views.ipynb").read_text("utf-8"))
        assert len(json.dumps(saved["cells"][0])) < 50_000
        saved["cells"][0]["source"] += ["  # An edit from outside loses the signature."]
        (tmp_path / "untrusted.ipynb").write_text(json.dumps(saved))
        page, complaints = browser.watched_page(chromium)
        notebook = browser.Notebook(page, address("views.ipynb"))
        notebook.wait_for_kernel()
        # ipywidgets reports each widget of an earlier kernel, on the page and in the console.
        expect(page.get_by_text("model not found").first).to_be_attached()
        expect(page.get_by_text("model not found").first).to_be_hidden()
        for name in ("views.ipynb", "untrusted.ipynb"):
            notebook.switch_to(name)
            assert all(is_drawn(notebook.cell(at).locator(".pl-still img")) for at in (0, 2, 4))
            expect(notebook.cell(2)).to_contain_text("2 Relu became Relu, 12 times")
        assert [each for each in complaints if "widget model not found" not in each] == []
        page.close()

    html, _ = (
        pytest.importorskip("nbconvert").HTMLExporter().from_filename(tmp_path / "views.ipynb")
    )
    page, _ = browser.watched_page(chromium, java_script_enabled=False)
    page.set_content(html)
    expect(page.locator(".pl-still img").first).to_be_visible()
    expect(page.locator(".pl-still img")).to_have_count(len(CELLS))


def test_exported_files_work_with_no_kernel_and_no_network(chromium, tmp_path):
    model = samples.layers()
    run = passlab.Manager("mine", [samples.merge_relus, samples.cancel_negations]).run(model)
    page, complaints = browser.watched_page(chromium, offline=True, color_scheme="dark")
    for subject, steps in [(model, [explore, pan_and_zoom]), (run, [scrub])]:
        path = tmp_path / f"{type(subject).__name__}.html"
        passlab.view(subject).save(path)
        page.goto(path.as_uri())
        for step in steps:
            step(page.locator(".pl-live"))
    assert not complaints
