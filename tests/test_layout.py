"""What import-linter's layers leave open."""

import graphlib
from collections import Counter
from pathlib import Path

import grimp

ROOT = Path(__file__).parent.parent
PACKAGES = "quantdock", "vllm_plugin", "tgi_layers", "rotorquant_weights", "benchmarks"


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and for type checking count too."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules)


def test_no_folder_holds_more_than_12_modules():
    modules = (path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    [(fullest, count)] = Counter(path.parent for path in modules).most_common(1)
    assert count <= 12, fullest
