"""Imports point in one direction, as docs/architecture.md describes."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from typing import NamedTuple

import pytest

from tests.support import ROOT

LAYERS = ["sharding", "trainer", "launch", "api"]  # the lowest first
DISTRIBUTED_PACKAGES = ("torchrec", "fbgemm_gpu", "torch.distributed")


class Import(NamedTuple):
    importer: str
    imported: str


def get_module_name(path):
    """Return the dotted name of a source file. That of a package's file ends in `__init__`."""
    parts = path.relative_to(ROOT).with_suffix("").parts
    if parts[0] == "api":  # installed as the top-level package
        parts = parts[1:]
    return ".".join(["shardvec", *parts])


PATHS_BY_MODULE = {
    get_module_name(path): path for layer in LAYERS for path in (ROOT / layer).rglob("*.py")
}


def get_parent_name(name):
    return name.rpartition(".")[0]


def get_layer_index(module):
    return LAYERS.index(PATHS_BY_MODULE[module].relative_to(ROOT).parts[0])


def iterate_imported_names(module):
    """Yield the dotted names that `module` imports, also in functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(PATHS_BY_MODULE[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative_name = "." * node.level + (node.module or "")
            source = resolve_name(relative_name, get_parent_name(module))
            yield from (f"{source}.{alias.name}" for alias in node.names)


def find_defining_module(name):
    """Return the module for an imported name, which is a module, a package or a member of one."""
    parent = get_parent_name(name)
    candidates = [name, parent, f"{name}.__init__", f"{parent}.__init__"]
    return next(candidate for candidate in candidates if candidate in PATHS_BY_MODULE)


def sort_topologically(imports, get_node):
    """Return the nodes that `get_node` maps modules to, with each after those that it imports.

    Raises:
        CycleError: The nodes import each other. The error lists the cycle.
    """
    dependencies = defaultdict(set)
    for importer, imported in imports:
        node = get_node(importer)
        dependencies[node] |= {get_node(imported)} - {node}
    return list(TopologicalSorter(dependencies).static_order())


@pytest.fixture(scope="module")
def all_imports():
    return [
        Import(module, name)
        for module in PATHS_BY_MODULE
        for name in iterate_imported_names(module)
    ]


@pytest.fixture(scope="module")
def internal_imports(all_imports):
    """The imports from one of the project's modules to another."""
    return {
        Import(importer, find_defining_module(name))
        for importer, name in all_imports
        if name.startswith("shardvec.")
    }


def test_modules_have_no_import_cycle(internal_imports):
    order = sort_topologically(internal_imports, lambda module: module)
    assert order.index("shardvec.sharding.errors") < order.index("shardvec.trainer.engine.loop")


def test_directories_have_no_import_cycle(internal_imports):
    assert "shardvec.trainer.config" in sort_topologically(internal_imports, get_parent_name)


@pytest.mark.parametrize("depth", [2, 3, 4])
def test_packages_have_no_import_cycle_through_their_subpackages(internal_imports, depth):
    def get_package(module):
        return tuple(module.split(".")[:depth])

    assert len(sort_topologically(internal_imports, get_package)) > len(LAYERS)


def test_no_layer_imports_a_higher_layer(internal_imports):
    upward_imports = [
        (importer, imported)
        for importer, imported in internal_imports
        if get_layer_index(importer) < get_layer_index(imported)
    ]
    assert upward_imports == []


def test_trainer_has_few_modules_outside_its_subpackages():
    assert len(list((ROOT / "trainer").glob("*.py"))) <= 3


def test_only_sharding_imports_torchrec_and_collectives(all_imports):
    importers = {
        importer
        for importer, name in all_imports
        if name.startswith(DISTRIBUTED_PACKAGES) and ".sharding." not in importer
    }
    assert importers == {"shardvec.launch.torchrun"}  # which only starts the ranks


def test_models_are_imported_only_through_the_registry(internal_imports):
    imported_from_outside = {
        imported
        for importer, imported in internal_imports
        if ".models." in imported and ".models." not in importer
    }
    assert imported_from_outside == {"shardvec.trainer.models.registry"}
