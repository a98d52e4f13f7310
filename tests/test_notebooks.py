"""The notebooks, in a kernel and in a real JupyterLab."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import time

import nbformat
import pytest
from browsing import chromium
from cases import CORPUS
from documents import NEEDS_TRANSFORMERS, NOTEBOOKS, ROOT, executed, outputs_of
from playwright.sync_api import expect


def notebook_of(*sources):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    return nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)), metadata=kernel)


def kinds(notebook):
    return [sorted(output.get("data", [output["output_type"]])) for output in outputs_of(notebook)]


def verdicts(notebook):
    text = "\n".join(output.data["text/plain"] for output in outputs_of(notebook) if "data" in output)
    return re.findall(r"^(?:FAULTY: [^;]*|HEALTHY|\d\. \w+ in [\w.]+)", text, re.MULTILINE)


@pytest.mark.parametrize("path", [path for path in NOTEBOOKS if path != NEEDS_TRANSFORMERS], ids=lambda path: path.stem)
def test_a_notebook_gives_the_outputs_that_it_was_committed_with(path):
    committed, fresh = nbformat.read(path, as_version=4), executed(nbformat.read(path, as_version=4))
    assert kinds(fresh) == kinds(committed) != []
    assert all(output.get("name") != "stderr" for output in outputs_of(fresh))
    assert "ipykernel_" not in str(outputs_of(fresh))
    assert verdicts(fresh) == verdicts(committed) != []


def test_the_first_look_takes_a_readers_own_folder(tmp_path):
    cells = nbformat.read(ROOT / "notebooks" / "first_look.ipynb", as_version=4).cells
    code = [cell.source for cell in cells if cell.cell_type == "code"]
    cases = ["profile_only", "gpt_xnnpack", "fault_masked_xnnpack"]
    sources = [source.replace("folder = None", f"folder = {str(CORPUS / case)!r}") for case in cases for source in code]
    outputs = [cell.outputs for cell in executed(notebook_of(*sources), tmp_path).cells]
    timed, sound, faulty = (str(outputs[start : start + len(code)]) for start in range(0, len(outputs), len(code)))
    assert "has timings but no tensors" in timed
    assert "image/png" in timed
    assert ["FAULTY" in text for text in (timed, sound, faulty)] == [False, False, True]


def test_plots_appear_once_and_progress_and_errors_leave_no_litter(tmp_path):
    notebook = notebook_of(
        "import inspector, time, matplotlib.pyplot as plt; from inspector.progress import progress\n"
        "errors = inspector.demo().errors()",
        "for metric in ('cosine', 'mse'): inspector.plot.bars(errors, metric)",
        "inspector.plot.bars(errors, 'mse'); plt.show()",
        "inspector.plot.bars(errors, 'mse', ax=plt.subplots()[1])",
        "inspector.plot.bars(errors, 'mse')",
        "with plt.rc_context({'figure.max_open_warning': 2}):\n"
        "    for rows in (1, 2, 3): inspector.plot.bars(errors.head(rows), 'mse')",
        "for _ in progress(range(3), 'waiting', 'step'): time.sleep(0.6)",
        "inspector.demo().tensor('nothing')",
        "import torch\n"
        "with inspector.Validations() as calls: inspector.validate(torch.sin)(torch.sin)(torch.ones(1))\n"
        "print(calls.report()['caller'][0])",
    )
    _, *plots, waiting, mistake, own_line = executed(notebook, tmp_path, allow_errors=True).cells
    assert [sum("image/png" in output.data for output in cell.outputs) for cell in plots] == [2, 1, 1, 1, 3]
    assert [output["data"] for output in waiting.outputs] == [{}]
    assert "\n".join(mistake.outputs[0].traceback).count("\n") < 8
    assert own_line.outputs[0].text == f"Cell In[{own_line.execution_count}], line 2\n"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Started as the README says, on a copy of the notebooks, and with a browser to open them."""
    home = tmp_path_factory.mktemp("lab")
    shutil.copytree(ROOT / "notebooks", home / "notebooks")
    recipe = subprocess.check_output(["make", "--dry-run", "--silent", "notebook"], cwd=ROOT, text=True).splitlines()[
        -1
    ]
    places = {f"JUPYTER_{kind}_DIR": str(home / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    options = "--no-browser --ip 127.0.0.1 --LabApp.news_url= --LabApp.expose_app_in_browser=True"
    options += " --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
    server = subprocess.Popen(
        [ROOT / recipe.split()[0], *recipe.split()[1:], *options.split()],
        cwd=home,
        env=os.environ | places | {"JUPYTER_TOKEN": (token := secrets.token_hex())},
        start_new_session=True,
    )
    try:
        while not (files := list((home / "RUNTIME").glob("jpserver-*-open.html"))):
            assert server.poll() is None
            time.sleep(0.2)
        address = json.loads(files[0].with_name(f"jpserver-{server.pid}.json").read_text())["url"]
        with chromium() as browser:
            context = browser.new_context(viewport={"width": 1280, "height": 4000}, color_scheme="null")
            context.set_default_timeout(120_000)
            context.route(
                lambda url: url.startswith("http") and not url.startswith(address), lambda route: route.abort()
            )

            def visit(path):
                page = context.new_page()
                page.goto(f"{address}{path}{'&' if '?' in path else '?'}token={token}")
                return page

            yield visit, home / "notebooks"
    finally:
        server.send_signal(signal.SIGTERM)
        server.wait()


def run_all(page):
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'")
    page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")


def test_the_first_notebook_reads_well_untrusted_and_then_runs(lab):
    visit, _ = lab
    page = visit("")
    for _ in ("as committed, which is untrusted", "once run"):
        source = page.locator("b:text-is('source') + span").first
        expect(source).to_have_text("make_corpus.py:17")
        expect(source).to_be_visible()
        # Both are measured in one call, since JupyterLab moves a cell while it renders those above.
        assert source.evaluate("value => value.offsetTop == value.previousElementSibling.offsetTop")
        faulty = page.locator(".jp-OutputArea tr", has_text="True").first
        expect(faulty).to_contain_text(re.compile("blocks.0.conv2.*convolution.*0.311"))
        assert faulty.evaluate("row => row.offsetWidth <= row.closest('div').clientWidth")
        expect(page.locator(".jp-OutputArea img").first).to_be_visible()
        assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0
        run_all(page)


def test_a_report_falls_back_to_a_summary_untrusted_and_in_the_default_export(lab):
    visit, folder = lab
    notebook = notebook_of(
        "import inspector; inspector.report(inspector.demo())",
        "errors = inspector.demo().errors()\n"
        "errors.assign(module='model.vision_tower.vision_model.encoder.layers.17.self_attn.' + errors['module'])",
    )
    nbformat.write(executed(notebook, folder), folder / "shared.ipynb")

    exported = visit(
        "nbconvert/html/notebooks/shared.ipynb?sanitize_html=true"
    )  # as JupyterLab's dialog asks by default
    text = exported.inner_text("body")
    assert "convolution in blocks.0.conv2" in text
    assert "<" not in text
    assert len(exported.content()) < 1_000_000

    page = visit("lab/workspaces/shared/tree/notebooks/shared.ipynb")
    expect(page.get_by_text("1. convolution in blocks.0.conv2")).to_be_visible()
    run_all(page)
    expect(page.frame_locator(".jp-OutputArea iframe").locator("#closeup h3")).to_contain_text("blocks.0.conv2")
    expect(page.get_by_text("This is a summary")).to_be_hidden()
    faulty = page.locator(".jp-OutputArea tr", has_text="True")
    expect(faulty).to_contain_text("layers.17.self_attn.blocks.0.conv2")
    assert faulty.evaluate("row => row.offsetWidth <= row.closest('div').clientWidth")

    report = page.frame_locator(".jp-OutputArea iframe").locator("body")
    expect(report).to_have_css("background-color", "rgb(255, 255, 255)")
    page.evaluate("jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})")
    expect(report).to_have_css("background-color", "rgb(20, 24, 29)")
