"""The import rules in docs/architecture.md."""

import ast
import re
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from importlib.metadata import version
from itertools import chain

import numpy as np
import pytest

import mep_cli

ALLOWED = {
    "rules": set(),
    "kernels": set(),
    "checks": set(),
    "files": set(),
    "torch": {"kernels"},
    "jax": {"kernels"},
    "heads": {"checks", "kernels", "products"},
    "products": {"checks", "kernels"},
    "engine": {"kernels", "products"},
    "job": {"files"},
    "rows": {"files", "checks", "kernels", "products"},
    "views": {"files", "rows"},
    "plan": {"job", "files", "rows", "views", "products", "checks"},
    "shards": {"job", "files", "rows", "plan"},
    "cli": {"job", "files", "commands", "bench"},
}
ALLOWED["commands"] = set(ALLOWED) - {"jax", "torch", "views", "cli"}
ALLOWED["bench"] = set(ALLOWED) - {"cli"} | {"sklearn"}
USES_JAX = ("kernels", "jax", "bench", "engine.jitted", "engine.devices", "products.on_device")
# `bench` makes files for the commands that it times, and the loader finds the compiled kernel.
TOUCHES_FILES = ("files", "shards", "bench", "kernels.native.loader")
FILE_CALLS = re.compile(
    r"\b(os\.path\.(l?exists|is(file|dir|link)|realpath|abspath|getsize)"
    r"|os\.(l?stat|fstat|open|read|listdir|scandir|walk|mkdir|makedirs|unlink|remove|replace)"
    r"|(?<![\w.])(?<!def )open|Path|glob\.\w+|tempfile\.\w+|shutil\.\w+|mmap\.mmap)\("
)


def modules(root):
    """Each module's name below `mep_cli`, and its text."""
    for path in (root / "mep_cli").glob("*/**/*.py"):
        yield ".".join(path.relative_to(root / "mep_cli").with_suffix("").parts), path.read_text()


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_packages_import_only_what_they_may(root):
    for module, text in modules(root):
        package, tree = module.split(".")[0], ast.parse(text)
        names = list(imports(ast.walk(tree)))
        used = {name.split(".")[1] for name in names if name.startswith("mep_cli.")}
        everywhere = {"rules", "forks", "environment", "__version__"}
        assert used <= ALLOWED[package] | {package} | everywhere, module
        if any(name.split(".")[0] == "jax" for name in names):
            assert module.startswith(USES_JAX), module
        prints = any(isinstance(n, ast.Name) and n.id == "print" for n in ast.walk(tree))
        assert package == "cli" or not prints, module


def names_in(text):
    """Those of variables, attributes and arguments."""
    nodes = ast.walk(ast.parse(text))
    return {getattr(node, kind, None) for node in nodes for kind in ("id", "attr", "arg")}


def test_what_only_computes_knows_no_job_layout_or_kind_of_file(root):
    unknown = {"Job", "Plan", "Sources", "Layout", "View", "by", "lower_is_better", "log_probs"}
    unknown |= {"is_table", "is_array", "is_run", "delimiter", "path"}
    for module, text in modules(root):
        if module.startswith(("rows.", "products.", "heads.", "checks.")):
            assert not names_in(text) & unknown, module
            assert not re.search(r"\.axis\b|--(by|axis|lower-is|log-probs)", text), module


def test_views_do_not_know_each_other(root):
    for module, text in modules(root):
        used = {name for name in imports(ast.walk(ast.parse(text))) if "mep_cli.views." in name}
        if module.startswith("views."):
            assert all(name.startswith("mep_cli.views.view.") for name in used), module


def test_options_keep_their_types(root):
    for module, text in modules(root):
        if module.startswith(("cli.", "commands.", "job.", "plan.")):
            assert not re.search(r"locals\(\)|\*\*options:", text), module


def test_no_two_classes_have_one_name(root):
    names = (re.findall(r"^class ([A-Z]\w*)", text, re.MULTILINE) for _, text in modules(root))
    assert [name for name, count in Counter(chain(*names)).items() if count > 1] == []


def test_no_modules_import_each_other(root):
    """Not by way of others, nor inside a function."""
    texts = {f"mep_cli.{module}": text for module, text in modules(root)}
    graph = {}
    for module, text in texts.items():
        names = set(imports(ast.walk(ast.parse(text))))
        graph[module] = (names | {name.rpartition(".")[0] for name in names}) & set(texts)
    assert len(list(TopologicalSorter(graph).static_order())) == len(texts)


def test_few_packages_touch_files(root):
    for module, text in modules(root):
        assert module.startswith(TOUCHES_FILES) or not FILE_CALLS.search(text), module


def test_the_architecture_page_lists_the_packages(root):
    listed = re.findall(r"^\| `(\w+)/`", (root / "docs/architecture.md").read_text(), re.MULTILINE)
    found = {path.parent.name for path in (root / "mep_cli").glob("*/__init__.py")}
    assert set(listed) == found == set(ALLOWED)


def test_the_version_is_the_distributions():
    assert mep_cli.__version__ == version("mep-cli")


@pytest.mark.parametrize(
    "command", ["verify t.npy --scores s.npy", "stats s.npy", "project s.npy --kernel direct"]
)
def test_a_command_without_jax_loads_nothing_that_is_slow_to_import(command, sample):
    np.save("t.npy", sample.targets)
    script = (
        "import sys; from mep_cli.cli.main import run; assert run(sys.argv[1:]) == 0; "
        "assert not {'jax', 'ml_dtypes', 'pyarrow.compute', 'pandas'} & set(sys.modules)"
    )
    arguments = f"{command} --mask m.npy --margin 0.3".split()
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
