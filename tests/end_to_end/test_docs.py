"""The docs' examples run, and their tables match the code."""

import re
from pathlib import Path

import pytest

from benchmarks.plots import plots
from kvferry import errors
from kvferry.cluster import messages as of_clusters
from kvferry.settings import Settings
from kvferry.store import messages
from kvferry.telemetry.requests import OUTCOMES
from kvferry.transfer import protocol

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "page",
    [
        "docs/transfer.md",
        "docs/store.md",
        "docs/telemetry.md",
        "docs/step-statistics.md",
        "docs/lmcache.md",
        pytest.param("docs/hybrid-models.md", marks=pytest.mark.slow),
        pytest.param("README.md", marks=pytest.mark.slow),
        pytest.param("docs/transformers.md", marks=pytest.mark.slow),
    ],
)
def test_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), page, "exec"), {})


def classes_in(module, base):
    found = [item for item in vars(module).values() if isinstance(item, type)]
    return [kind.__name__ for kind in found if issubclass(kind, base) and kind is not base]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("settings", Settings.__struct_fields__),
        ("telemetry", OUTCOMES),
        ("errors-and-limits", classes_in(errors, errors.KVFerryError)),
        (
            "wire-format",
            [
                name
                for each in (protocol, messages, of_clusters)
                for name in classes_in(each, protocol.Message)
            ],
        ),
    ],
)
def test_everything_is_documented(page, names):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {path}#{anchor}"


def test_plots_show_their_tables():
    """`python -m benchmarks.plots` draws them again."""
    drawn = {f"plots/{path.name}": path.read_text() for path in ROOT.glob("docs/plots/*")}
    assert drawn
    assert {plot.path for plot in plots() if plot.table in drawn[plot.path]} == drawn.keys()
