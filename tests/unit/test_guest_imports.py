"""The guest package's import graph."""

import pytest

from support.helpers import run_script


@pytest.mark.parametrize("package", ["agentenv", "agentenv_guest"])
def test_no_module_is_in_an_import_cycle(package):
    """grimp also counts imports inside functions and under TYPE_CHECKING."""
    graph = pytest.importorskip("grimp").build_graph(package, cache_dir=None)
    cycle_edges = [
        (importer, imported)
        for importer in graph.modules
        for imported in graph.find_modules_directly_imported_by(importer)
        if graph.chain_exists(imported, importer)
    ]
    assert graph.count_imports() > 0 and cycle_edges == []


def test_task_guest_imports_neither_numpy_nor_gymnasium():
    source = """
        import pkgutil, sys
        from agentenv_guest import adapter_factory, microvm_main, tasks, template_main
        adapter_factory.create_adapter("tasks", None)
        for entry_point in tasks.ENTRY_POINTS.values():
            pkgutil.resolve_name(entry_point)
        print(sorted({"numpy", "gymnasium"} & sys.modules.keys()))
    """
    assert run_script(source) == "[]\n"
