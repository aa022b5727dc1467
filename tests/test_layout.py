"""What import-linter's layers leave open."""

import graphlib
from pathlib import Path

import grimp

ROOT = Path(__file__).parent.parent
PACKAGES = "quantdock", "vllm_plugin", "tgi_layers", "rotorquant_weights", "benchmarks"


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and for type checking count too."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules)


def test_the_core_has_few_modules_outside_its_packages():
    assert len(list((ROOT / "quantdock").glob("*.py"))) <= 8
