"""The notebooks and the docs' examples run."""

import doctest

import pytest
from documents import ROOT, blocks, kinds_of_output, notebooks

PAGES = [page.relative_to(ROOT) for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]


@pytest.mark.parametrize("name", notebooks(with_executorch=False))
def test_notebook_runs_and_draws(name):
    assert {"text/html", "image/png"} <= kinds_of_output(name)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "pycon")], ids=str)
def test_examples_give_what_they_show(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    examples = doctest.DocTestParser().get_doctest("\n".join(blocks(page, "pycon")), {}, str(page), None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS).run(examples).failed == 0
