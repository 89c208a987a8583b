import ast
from graphlib import TopologicalSorter

from helpers import ROOT

from cotlab.storage.records import CORE_MODULES

PACKAGE = ROOT / "cotlab"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def list_imports(path):
    """Return the modules of cotlab that a file imports, also within functions."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("cotlab"):
            names |= {
                f"{node.module}.{alias.name}" if f"{node.module}.{alias.name}" in MODULES else node.module
                for alias in node.names
            }
    return names


def test_package_has_no_import_cycle():
    graph = {name: list_imports(path) for name, path in MODULES.items()}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


def test_core_does_not_import_scheduling_plotting_or_reporting():
    outer_layers = ("cotlab.study", "cotlab.scoring", "cotlab.stats", "cotlab.figures", "cotlab.presets", "cotlab.cli")
    for path in (path for pattern in CORE_MODULES for path in PACKAGE.glob(pattern)):
        assert not [name for name in list_imports(path) if name.startswith(outer_layers)], path.name


def test_package_map_lists_every_top_level_module():
    page = (ROOT / "docs" / "development.md").read_text("utf-8")
    for name in {name.split(".")[1] for name in MODULES if "." in name}:
        assert (f"{name}/" if (PACKAGE / name).is_dir() else f"{name}.py") in page
