"""The manual's examples run, its links lead somewhere, and its reference is current."""

import re
import runpy
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.processes import shell

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, mep):
    shutil.copytree(ROOT / "sample_data", "sample_data")
    names = {}
    for language, code in examples(page):
        if language == "sh":
            done = shell(code)
            assert done.returncode == 0, code + done.stderr
        elif "torch" not in code or find_spec("torch"):
            exec(code, names)


@pages
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_reference_is_current(mep):
    generated = runpy.run_path(str(Path(__file__).with_name("reference.py")))["reference"]()
    assert (ROOT / "docs/reference.md").read_text() == generated
    for command in ("project", "verify", "stats", "bench"):
        assert f"\n    mep {command} " in mep(f"{command} --help").out


def test_the_json_keys_are_the_manuals(mep, sample):
    table = (ROOT / "docs/pipelines.md").read_text()
    for command in ("project", "verify", "stats"):
        listed = re.search(rf"^\| `{command}` \| ([^;|]*)", table, re.MULTILINE)[1]
        report = mep(f"{command} s.npy --mask m.npy --margin 1 --json", status=None).json
        assert set(report) == set(re.findall(r"`(\w+)`", listed))


@pytest.mark.slow
def test_the_training_example(tmp_path):
    command = [sys.executable, ROOT / "docs/examples/digits.py", "--seeds", "2", "--steps", "150"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    accuracy = re.search(r"\| MEP L2 \| ([\d.]+)", done.stdout)[1]
    assert float(accuracy) > 90 and (tmp_path / "digits.png").exists()
