"""A Jupyter server of our own on the loopback address, with a headless Chromium looking at it."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import nbformat

PANEL = "jupyterapp.shell.currentWidget"


def find_browser():
    names = (os.environ.get("PERFNB_BROWSER", "chromium"), "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


def notebook(*sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})


class Lab:
    COMMAND = (
        "jupyterlab",
        "--expose-app-in-browser",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    )

    def __init__(self, root, workspaces, url, token, browser):
        self.root, self.workspaces, self._url, self._token = root, workspaces, url, token
        self.page = browser.new_page(viewport={"width": 1280, "height": 1100})
        self.page.set_default_timeout(90_000)
        self.errors, self.outside_requests = [], []
        self.page.on("pageerror", self._on_error)
        self.page.on("console", self._on_console)
        self.page.on("request", self._on_request)
        self.page.on("dialog", lambda dialog: dialog.accept())

    def _on_error(self, error):
        # JupyterLab's widget manager throws this for a notebook that opens with no kernel.
        stack = error.stack or str(error)
        if not ("(reading 'kernel')" in stack and "jupyterlab-manager" in stack):
            self.errors.append(stack)

    def _on_console(self, message):
        if message.type == "error" and "perfnb" in message.text:
            self.errors.append(message.text)

    def _on_request(self, request):
        if request.url.startswith("http") and not request.url.startswith(self._url):
            self.outside_requests.append(request.url)

    def open(self, name, content=None):
        if content is not None:
            nbformat.write(content, self.root / name)
        self._go(f"lab/tree/{name}?reset&")

    def open_workspace(self):
        """As a first visit does."""
        self._go("lab?")

    def _go(self, address):
        self.page.goto(f"{self._url}{address}token={self._token}")
        self.page.wait_for_function(
            f"window.jupyterapp && {PANEL}?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def open_without_kernel(self, name, content=None):
        """In a fresh page, so that nothing is left of an earlier run."""
        if content is not None:
            nbformat.write(content, self.root / name)
        self.page.goto(f"{self._url}lab?reset&token={self._token}")
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate(
            "path => jupyterapp.restored.then(() => jupyterapp.commands.execute('docmanager:open',"
            "{path, kernelPreference: {shouldStart: false, canStart: false}})).then(() => null)",
            name,
        )
        self.page.wait_for_function(f"{PANEL}?.context?.isReady")
        assert self.page.evaluate(f"{PANEL}.sessionContext.session?.kernel?.id ?? null") is None

    def run_all(self):
        """Starts the cells; `wait` waits for them."""
        self.page.evaluate(
            "() => { window.cellsDone = false;"
            "jupyterapp.commands.execute('notebook:run-all-cells')"
            ".finally(() => { window.cellsDone = true }).catch(() => {}) }"
        )

    def wait(self, seconds=120):
        self.page.wait_for_function("window.cellsDone", timeout=seconds * 1000, polling=1000)

    def save(self, name):
        self.page.evaluate(f"{PANEL}.context.save()")
        return nbformat.read(self.root / name, as_version=4)

    def reload(self):
        """Does not wait for the kernel, which may be busy."""
        self.page.reload()
        self.page.wait_for_function(f"window.jupyterapp && {PANEL}?.context?.isReady")

    def wait_for_widgets(self):
        """Returns once the page has had the kernel's widgets back, and has run their code."""
        self.page.wait_for_function("globalThis.perfnbSlots")

    def reopen(self, name):
        """Closes the notebook's tab inside the page, and opens it again."""
        self.page.evaluate(f"{PANEL}.dispose()")
        self.page.evaluate(
            "path => jupyterapp.commands.execute('docmanager:open', {path}).then(() => null)", name
        )

    def restart_kernel(self):
        self.page.evaluate(f"{PANEL}.sessionContext.restartKernel()")

    def shut_down_kernel(self):
        self.page.evaluate(f"{PANEL}.sessionContext.shutdown()")


class Classic(Lab):
    """Notebook 6, which only the environment of `make test-colab` has."""

    COMMAND = ("notebook", "--NotebookApp.enable_mathjax=False")
    _IDLE = "window.Jupyter?.notebook?.kernel?.info_reply?.status && !Jupyter.notebook.kernel_busy"

    def _on_error(self, error):
        # ipywidgets 7 throws these for any widget: the first when it is cleared before it is drawn,
        # and the second when it is closed while displayed.
        stack = error.stack or str(error)
        is_known = "Host is not attached" in stack or "AnyView.remove" in stack
        if not (is_known and "jupyter-js-widgets" in stack.splitlines()[1]):
            self.errors.append(stack)

    def open(self, name, content):
        nbformat.write(content, self.root / name)
        self.page.goto(f"{self._url}notebooks/{name}?token={self._token}")
        self.page.wait_for_function(f"{self._IDLE} && Jupyter.notebook.kernel.widget_manager")

    def run_all(self):
        self.page.evaluate("Jupyter.notebook.execute_all_cells()")

    def wait(self, seconds=120):
        done = "Jupyter.notebook.get_cells().every((cell) => cell.input_prompt_number !== '*')"
        self.page.wait_for_function(done, timeout=seconds * 1000, polling=1000)

    def save(self, name):
        self.page.evaluate("Jupyter.notebook.save_notebook().then(() => null)")
        return nbformat.read(self.root / name, as_version=4)

    def reload(self):
        self.page.reload()
        self.page.wait_for_function("window.Jupyter?.notebook?._fully_loaded")

    def restart_kernel(self):
        self.page.evaluate("Jupyter.notebook.restart_kernel({ confirm: false }).then(() => null)")


def _free_port():
    """Binder's Jupyter Server, given port 0, does not tell which it took."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _server_address(runtime, server, log):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline and server.poll() is None:
        for file in runtime.glob("*server-*.json"):
            text = file.read_text()
            if text.rstrip().endswith("}") and _is_listening(json.loads(text)["port"]):
                return json.loads(text)["url"]
        time.sleep(0.1)
    raise RuntimeError(f"Jupyter did not start:\n{log.read_text()}")


def _register_kernel(data, python):
    argv = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (folder := data / "kernels" / "python3").mkdir(parents=True)
    spec = {"argv": argv, "display_name": "Python 3", "language": "python"}
    (folder / "kernel.json").write_text(json.dumps(spec))


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=find_browser(), args=flags)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def running_lab(folder: Path, server_python=sys.executable, kernel_python=None, front_end=Lab):
    """The server and the kernels may come from environments other than the tests' own."""
    root, state, token = folder / "work", folder / "state", secrets.token_hex(16)
    root.mkdir()
    state.mkdir()
    places = (
        "IPYTHONDIR",
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_DATA_DIR",
        "JUPYTER_RUNTIME_DIR",
        "JUPYTERLAB_SETTINGS_DIR",
        "JUPYTERLAB_WORKSPACES_DIR",
    )
    environment = {**os.environ, **{name: str(state / name) for name in places}}
    if kernel_python is not None:
        _register_kernel(state / "JUPYTER_DATA_DIR", kernel_python)
        environment["JUPYTER_PREFER_ENV_PATH"] = "0"
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={_free_port()}"]
    log = state / "server.log"
    with ExitStack() as stack:
        server = subprocess.Popen(
            [server_python, "-m", *front_end.COMMAND, *options],
            cwd=root,
            env={**environment, "JUPYTER_TOKEN": token},
            stdout=stack.enter_context(log.open("w")),
            stderr=subprocess.STDOUT,
        )
        stack.callback(server.wait, 60)
        stack.callback(server.terminate)
        url = _server_address(state / "JUPYTER_RUNTIME_DIR", server, log)
        browser = stack.enter_context(chromium())
        yield front_end(root, state / "JUPYTERLAB_WORKSPACES_DIR", url, token, browser)
