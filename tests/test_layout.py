"""Imports follow the layer order and are acyclic, and slow or optional ones are lazy."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

from support import TESTS_DIRECTORY

PACKAGE_DIRECTORY = TESTS_DIRECTORY.parent / "jaxglm"
LAYERS = [
    *("tuning", "arrays", "spellings", "errors", "checksums", "datasets", "families", "design", "linalg", "solver"),
    *("kernel", "runtime", "rowwise", "execution", "recovery", "model", "inference", "report", "resampling", "fit"),
    *("many", "simulation", "api", "sklearn", "__init__"),
]
FORBIDDEN_IMPORTS = {
    "families": {"pandas"},
    "design": {"jax", "jaxglm.families"},
    "solver": {"pandas", "scipy", "jaxglm.design"},
    **{
        layer: {"pandas", "jaxglm.design"}
        for layer in ("linalg", "kernel", "runtime", "rowwise", "execution", "recovery")
    },
}


def collect_imports():
    """Return the qualified names that each module imports, including inside functions."""
    imports_by_module = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        names |= {
            f"{node.module}.{alias.name}" for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names
        }
        imports_by_module[".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)] = names
    return imports_by_module


def test_each_layer_imports_only_from_those_below():
    for module, names in collect_imports().items():
        layer = module.split(".")[1]
        for name in names:
            if name.startswith("jaxglm."):
                assert LAYERS.index(name.split(".")[1]) <= LAYERS.index(layer), (module, name)
            assert not any(f"{name}.".startswith(f"{forbidden}.") for forbidden in FORBIDDEN_IMPORTS.get(layer, ())), (
                module,
                name,
            )


def test_the_import_graph_is_acyclic():
    imports_by_module = collect_imports()
    graph = {
        module: {part for name in names for part in (name, name.rpartition(".")[0]) if part in imports_by_module}
        for module, names in imports_by_module.items()
    }
    assert any(graph.values())
    assert len(list(TopologicalSorter(graph).static_order())) == len(imports_by_module)


def run_python(program):
    """Run `program` in a new interpreter, and return its standard output."""
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout


def test_slow_libraries_are_imported_only_on_use():
    loaded_modules = run_python("import sys, jaxglm; print(*sys.modules)").split()
    assert "jax" in loaded_modules
    assert not {"matplotlib", "optax", "scipy.interpolate", "scipy.optimize", "sklearn", "tqdm"} & set(loaded_modules)


def test_without_matplotlib_help_and_signatures_work_and_a_plot_names_the_extra():
    stdout = run_python("""
import sys
sys.modules["matplotlib"] = None
import jaxglm as jg
help(jg.Fit)
import inspect
for result_class in (jg.Fit, jg.Fits, jg.Study):
    for _, method in inspect.getmembers(result_class, inspect.isfunction):
        inspect.signature(method)
try:
    jg.mean_variance([1, 2, 3, 5], by=list("aabb")).plot()
except ImportError as error:
    print(error)
""")
    assert "rootogram" in stdout
    assert stdout.endswith("jaxglm's 'plot' extra.\n")


def test_layers_above_the_model_do_not_import_solver_internals():
    internals = ("jaxglm.solver.", "jaxglm.execution.", "jaxglm.recovery.")
    violations = [
        (module, name)
        for module, names in collect_imports().items()
        if LAYERS.index(module.split(".")[1]) > LAYERS.index("model")
        for name in names
        if name.startswith(internals)
    ]
    assert not violations
