"""How large a report is, and how soon headless Chromium has it ready. `--picture FILE` redraws the README's instead."""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

from cases import case
from playwright.sync_api import Browser, sync_playwright
from tabulate import tabulate

import inspector

# Notes when each part first appears.
WATCH = """
window.seen = {};
new MutationObserver(() => {
  for (const part of ["#verdict p", "#rows td", "#along .point", "body[data-ready]"])
    if (document.querySelector(part)) seen[part] ??= performance.now();
}).observe(document, { childList: true, subtree: true, attributes: true });
"""
SORT = """() => {
  const start = performance.now();
  [...document.querySelectorAll("#rows th")].find((head) => head.innerText == "introduced").click();
  return new Promise((done) => setTimeout(() => requestAnimationFrame(() => done(performance.now() - start)), 20));
}"""


def seconds(browser: Browser, path: Path) -> list[float]:
    with browser.new_page() as page:
        page.add_init_script(WATCH)
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        return [time / 1000 for time in (*page.evaluate("seen").values(), page.evaluate(SORT))]


def picture(browser: Browser, path: Path, output: str) -> None:
    inspector.report(case("fault_masked_xnnpack")).save(path)
    with browser.new_page(viewport={"width": 1040, "height": 1000}) as page:
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        height = page.locator("#rows").bounding_box()["y"]
        page.screenshot(path=output, clip={"x": 0, "y": 0, "width": 1040, "height": height})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture")
    arguments, rows = parser.parse_args(), []
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser, path = playwright.chromium.launch(executable_path=shutil.which("chromium")), Path(folder, "page.html")
        if arguments.picture:
            return picture(browser, path, arguments.picture)
        for name in ("big_resnet50", "nodes_20000"):
            inspector.report(case(name)).save(path)
            times = zip(*(seconds(browser, path) for _ in range(5)), strict=True)
            rows.append([name, path.stat().st_size / 1e6, *map(statistics.median, times)])
    headers = ["report of", "MB", "verdict s", "table s", "chart s", "everything s", "one sort s"]
    return print(tabulate(rows, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
