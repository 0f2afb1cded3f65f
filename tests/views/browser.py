"""Headless Chromium, and a JupyterLab of our own for it to drive."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import passlab

# Generous, for a loaded machine. Nothing waits this long unless it is going to fail.
PATIENCE_SECONDS = 90
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
LAB_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
    "docmanager-extension/plugin": {"autosave": False},
}


@contextlib.contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    if (path := next(found, None)) is None:
        pytest.skip("there is no chromium on PATH")
    playwright.expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=FLAGS)


def watched_page(browser, **options):
    """A page, and a list that collects its console errors and its requests to other hosts."""
    page, complaints = browser.new_page(viewport={"width": 1300, "height": 900}, **options), []
    page.set_default_timeout(PATIENCE_SECONDS * 1000)

    def note_request(request):
        if request.url.startswith("http") and urlsplit(request.url).hostname != "127.0.0.1":
            complaints.append(f"request to {request.url}")

    def note_line(line):
        if line.type == "error":
            complaints.append(f"{line.text} at {line.location['url']}")

    page.on("request", note_request)
    page.on("pageerror", lambda error: complaints.append(f"uncaught {error}"))
    page.on("console", note_line)
    return page, complaints


@contextlib.contextmanager
def jupyterlab(folder):
    """Serves `folder`, which also takes all settings and state. Yields a notebook's address."""
    pytest.importorskip("jupyterlab")
    for name, settings in LAB_SETTINGS.items():
        path = folder / f"config/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    token = secrets.token_hex(16)
    environment = {
        **{name: value for name, value in os.environ.items() if name != "PASSLAB_WIDGETS"},
        **{f"JUPYTER_{n.upper()}_DIR": str(folder / n) for n in ("config", "data", "runtime")},
        "IPYTHONDIR": str(folder / "ipython"),
        "JUPYTER_TOKEN": token,
        "PYTHONPATH": str(Path(passlab.__file__).parents[1]),
    }
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--port=0"]
    command += ["--ip=127.0.0.1", "--expose-app-in-browser", "--LabApp.extension_manager=readonly"]
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        address = _address(server, folder)
        yield lambda name: f"{address}doc/tree/{name}?token={token}"
    finally:
        server.terminate()
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:
            server.kill()


def _address(server, folder):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError, ValueError):
            return json.loads((folder / f"runtime/jpserver-{server.pid}.json").read_text())["url"]
        time.sleep(0.1)
    raise AssertionError(f"JupyterLab did not start:\n{(folder / 'server.log').read_text()}")


class Notebook:
    """A notebook that is open in a page."""

    WIDGET = "window.jupyterapp?.shell.currentWidget"

    def __init__(self, page, address):
        self.page = page
        page.goto(address)
        page.wait_for_function(f"{self.WIDGET}?.context?.isReady")
        page.locator("#jupyterlab-splash").wait_for(state="detached")

    @staticmethod
    def write(path, sources):
        nbformat = pytest.importorskip("nbformat")
        cells = [nbformat.v4.new_code_cell(source) for source in sources]
        kernel = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)

    def switch_to(self, name):
        self.command("docmanager:open", path=name)
        context = f"{self.WIDGET}?.context"
        self.page.wait_for_function(f"{context}?.path == {name!r} && {context}.isReady")

    def command(self, name, **arguments):
        script = "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }"
        self.page.evaluate(script, [name, arguments])

    def wait_for_kernel(self):
        kernel = f"{self.WIDGET}.sessionContext.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.connectionStatus == 'connected'")
        self.page.evaluate(f"async () => {{ await {kernel}.info }}")

    def run_all(self):
        self.wait_for_kernel()
        self.command("notebook:run-all-cells")

    def cell(self, position):
        panel = self.page.evaluate(f"{self.WIDGET}.id")
        cell = self.page.locator(f'[id="{panel}"] .jp-CodeCell').nth(position)
        cell.scroll_into_view_if_needed()
        return cell

    def python(self, code):
        """Runs a statement in the kernel, and returns what it printed."""
        script = f"""async (code) => {{
            const future = {self.WIDGET}.sessionContext.session.kernel.requestExecute({{code}});
            let printed = "";
            future.onIOPub = ({{content}}) => {{ printed += content.text ?? content.evalue ?? "" }};
            await future.done;
            return printed.trim();
        }}"""
        return self.page.evaluate(script, code)

    def shut_down(self):
        self.page.evaluate(f"async () => {{ await {self.WIDGET}.sessionContext.shutdown() }}")

    def save(self):
        self.page.evaluate(f"async () => {{ await {self.WIDGET}.context.save() }}")
