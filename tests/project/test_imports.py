"""The import rules in docs/architecture.md."""

import ast
import re
from importlib.metadata import version

import mep_cli

ALLOWED = {
    "rules": set(),
    "kernels": set(),
    "checks": set(),
    "formats": set(),
    "torch": set(),
    "core": {"kernels"},
    "bench": {"core", "torch"},
    "jobs": {"formats", "checks", "core"},
    "cli": {"jobs", "bench"},
}
USES_JAX = {"kernels", "core", "bench"}


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_packages_import_only_what_they_may(root):
    for path in (root / "mep_cli").glob("*/**/*.py"):
        package, tree = path.relative_to(root).parts[1], ast.parse(path.read_text())
        names = list(imports(ast.walk(tree)))
        used = {name.split(".")[1] for name in names if name.startswith("mep_cli.")}
        assert used <= ALLOWED[package] | {package, "rules", "__version__"}, path
        assert package in USES_JAX or not any(name.split(".")[0] == "jax" for name in names), path
        if package == "jobs":
            assert not any(name.startswith("mep_cli.core") for name in imports(tree.body)), path
        prints = any(isinstance(n, ast.Name) and n.id == "print" for n in ast.walk(tree))
        assert package == "cli" or not prints, path


def test_the_architecture_page_lists_the_packages(root):
    listed = re.findall(r"^\| `(\w+)/`", (root / "docs/architecture.md").read_text(), re.MULTILINE)
    found = {path.parent.name for path in (root / "mep_cli").glob("*/__init__.py")}
    assert set(listed) == found == set(ALLOWED)


def test_the_version_is_the_distributions():
    assert mep_cli.__version__ == version("mep-cli")
