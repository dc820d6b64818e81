"""Runs each page's examples in order, in a new process and an empty directory, and compares their output.

With KUJI_UPDATE_DOCS=1 it writes the outputs and figures into the manual instead. CONTRIBUTING.md describes
the blocks that a page may have.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import kuji

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(
    r"^<!-- (?P<assertion>assert [^\n]*) -->$"
    r"|^```(?P<language>\w+)\n(?P<source>.*?)^```\n"
    r'(?:\n```text title="Output"\n(?P<output>.*?)^```\n)?',
    re.MULTILINE | re.DOTALL,
)
ID_OR_TIME = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}|\d{4}-\d\d-\d\d[ T]\d\d:\d\d[\d:.+Z]*")
OUTPUT_SEPARATOR = "\0"
MAX_FIGURE_SIZE, FIGURE_COLOR_COUNT = (1200, 1200), 96


def convert_example(example):
    """Return the Python source that runs a block or a hidden assertion."""
    language, source = example["language"], example["source"]
    if example["assertion"] or language == "python":
        return example["assertion"] or source
    if language in ("toml", "csv") and source.startswith("# "):  # its first line names the file
        name, _, content = source.removeprefix("# ").partition("\n")
        return f"Path({name!r}).write_text({content!r}, 'utf-8')"
    return "\n".join(map(convert_line, source.replace("\\\n", "").splitlines())) if language == "sh" else ""


def convert_line(line):
    """A command runs, and a comment such as "# 2 days later" moves the clock."""
    if delay := re.fullmatch(r"# (\d+ \w+) later", line):
        return (
            "from kuji.experiments import times; "
            "times.get_current_time = lambda before=times.get_current_time: "
            f"before() + times.read_duration({delay[1]!r}, 'delay')"
        )
    return f"assert main({shlex.split(line, comments=True)[1:]!r}) == 0" if line.startswith("kuji ") else ""


def run_examples(examples, directory):
    """Return each example's standard output, with an ellipsis for each id, time and absolute path."""
    steps = [f"{convert_example(example)}\nprint(end={OUTPUT_SEPARATOR!r})" for example in examples]
    script = "\n".join(["from pathlib import Path", "import kuji", "from kuji.cli import main", *steps])
    (directory / "page.py").write_text(script, "utf-8")
    environment = {
        name: value for name, value in os.environ.items() if name not in ("KUJI_DB", "FORCE_COLOR")
    }
    process = subprocess.run(
        [sys.executable, "page.py"], cwd=directory, env=environment, capture_output=True, encoding="utf-8"
    )
    assert process.returncode == 0, process.stderr
    output = ID_OR_TIME.sub("...", process.stdout.replace(str(directory), "..."))
    output = re.sub(r" +$", "", output, flags=re.MULTILINE)
    return output.split(OUTPUT_SEPARATOR)[:-1]


def save_figure(source_path, target_path):
    target_path.parent.mkdir(parents=True, exist_ok=True)
    with Image.open(source_path) as image:
        image.thumbnail(MAX_FIGURE_SIZE)
        image.convert("RGB").quantize(FIGURE_COLOR_COUNT, Image.Quantize.FASTOCTREE).save(
            target_path, optimize=True
        )


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_give_the_shown_output_and_figures(page, tmp_path):
    text = updated_text = page.read_text("utf-8")
    examples = list(EXAMPLE.finditer(text))
    for example, output in reversed(list(zip(examples, run_examples(examples, tmp_path), strict=True))):
        if example["output"] is not None:
            assert output, f"this example prints nothing:\n{example['source']}"
            start, end = example.span("output")
            updated_text = updated_text[:start] + output + updated_text[end:]
    figure_names = re.findall(rf"\]\(images/{page.stem}/([^)]+)\)", text)
    assert [name for name in figure_names if not (tmp_path / name).exists()] == []
    if os.environ.get("KUJI_UPDATE_DOCS") == "1":
        page.write_text(updated_text, "utf-8")
        for name in figure_names:
            save_figure(tmp_path / name, page.parent / "images" / page.stem / name)
    else:
        assert text == updated_text, "an output changed: run `make docs-examples`, and review the diff"


def test_links_resolve_on_a_git_host(subtests):
    for page in PAGES:
        for target, anchor in re.findall(
            r'(?:\]\(|src=")(?!http)([^)#"]*)#?([\w-]*)', page.read_text("utf-8")
        ):
            with subtests.test(page=page.name, target=target, anchor=anchor):
                linked_path = page.parent / (target or page.name)
                assert linked_path.exists()
                assert not anchor or anchor in list_anchors(linked_path)


def test_the_python_reference_has_every_public_name():
    documented_names = re.findall(r"^::: kuji\.(\w+)$", (ROOT / "docs/python.md").read_text("utf-8"), re.M)
    assert sorted(documented_names) == sorted(kuji.__all__)


def test_the_navigation_has_every_page():
    listed_names = re.findall(r'"([\w-]+\.md)"', (ROOT / "zensical.toml").read_text("utf-8"))
    assert sorted(listed_names) == sorted(page.name for page in PAGES if page.parent != ROOT)
