"""The manual's examples run, its links lead somewhere, and its reference is current."""

import inspect
import re
import runpy
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.manual import PAGES, ROOT, blocks, commands, shows
from support.processes import shell

import mep_cli

pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
RUNNABLE = ("sh", "console", "python")


def check_shell(script, shown=None):
    done = shell(f"exec 2>&1\n{script}", PYTHONIOENCODING="utf-8")
    assert done.returncode == 0, script + done.stdout
    assert shown is None or shows(shown, done.stdout), script + "\n" + done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, *RUNNABLE)], ids=lambda page: page.name
)
def test_examples_run_and_print_what_is_shown(page, mep, capfd):
    shutil.copytree(ROOT / "sample_data", "sample_data")
    names = {}
    for language, code, shown in blocks(page, *RUNNABLE):
        if language == "sh":
            check_shell(code, shown or None)
        elif language == "console":
            for command, output in commands(code):
                check_shell(command, output)
        elif "torch" not in code or find_spec("torch"):
            capfd.readouterr()
            exec(code, names)
            assert not shown or shows(shown, capfd.readouterr().out), code


def test_the_readmes_first_command_prints_what_is_shown(mep):
    shutil.copytree(ROOT / "sample_data", "sample_data")
    _, command, shown = blocks(ROOT / "README.md", "shell")[0]
    assert shows(shown, mep(command.split(".venv/bin/mep ")[1]).err)


def test_output_must_match_but_for_the_dots():
    assert shows("a\n...\nd\n", "a\nb\nc\nd\n") and not shows("a\n...\nd\n", "a\nb\nd\ne\n")
    assert not shows("", "a\n")


def written_signature(function):
    """As the manual writes one: no annotations, and double quotes."""
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return str(bare).replace("'", '"')


def test_the_signatures_are_the_librarys():
    page = (ROOT / "docs/library.md").read_text()
    for name in ("project", "linear_loss", "gap", "l1mep", "l2mep"):
        assert f"`{name}{written_signature(getattr(mep_cli, name))}`" in page, name
    of_project = written_signature(mep_cli.project).replace(" ids=None, label_scores=None,", "")
    assert written_signature(mep_cli.levels) == of_project
    assert written_signature(mep_cli.loss) == of_project.replace(' move="both", bounds=None,', "")
    head = f"linear_loss{written_signature(mep_cli.linear_loss)}"
    assert head in (ROOT / "docs/embeddings.md").read_text()
    named = set(re.findall(r"`(\w+)[`(]", page))
    assert set(mep_cli.__all__) - {"__version__"} <= named


def test_the_keywords_of_project_batch_are_listed():
    page = (ROOT / "docs/datasets.md").read_text()
    listed = re.findall(r"`(\w+)`", re.search(r"`margin`, `row_margins`[^.]*", page)[0])
    assert {"batch", "scores", *listed} == set(inspect.signature(mep_cli.project_batch).parameters)


def test_the_signatures_are_pytorchs(torch_device):
    from mep_cli import torch as ours

    page = (ROOT / "docs/pytorch.md").read_text()
    assert f"`{written_signature(ours.MEPLoss)}`" in page
    for name in ("project", "levels", "gap", "loss", "linear_loss"):
        of_jax, of_torch = (inspect.signature(getattr(m, name)).parameters for m in (mep_cli, ours))
        row = re.search(rf"^\| \[?`{name}`.*", page, re.MULTILINE)
        written = set(re.findall(r"`(\w+=[^`]*)`", row[0] if row else ""))
        added = set(of_torch) - set(of_jax) - {"kernel", "dim"}
        assert written == {f"{k}={of_torch[k].default!r}".replace("'", '"') for k in added}, name
        assert set(of_jax) <= set(of_torch)


@pages
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_reference_is_current(mep):
    generated = runpy.run_path(str(Path(__file__).with_name("reference.py")))["reference"]()
    assert (ROOT / "docs/reference.md").read_text() == generated
    for command in ("project", "verify", "stats", "fit", "predict", "repair", "tune", "bench"):
        assert f"\n    mep {command} " in mep(f"{command} --help").out


def test_the_json_keys_are_the_manuals(mep, sample):
    table = (ROOT / "docs/pipelines.md").read_text()
    jobs = dict.fromkeys(("project", "verify", "stats"), "--mask m.npy --margin 1") | {
        "fit": "--labels y.npy",
        "predict": "--dot s.head.safetensors",
        "repair": "--labels y.npy --dot s.head.safetensors --margin 0.01",
        "tune": "--labels y.npy --cosine s.npy",
    }
    for command, options in jobs.items():
        listed = re.search(rf"^\| `{command}` \| ([^;|]*)", table, re.MULTILINE)[1]
        report = mep(f"{command} s.npy {options} --json", status=None).json
        measures = (ROOT / "docs/operation.md").read_text().partition("### Measures")[2]
        others = {key for key in report if key.endswith(("_f1", "_1", "_5", "_10"))}
        assert all(f"`{key}`" in measures for key in others)
        assert set(report) - others == set(re.findall(r"`(\w+)`", listed))
