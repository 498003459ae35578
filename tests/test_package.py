"""The package's public names, its files, and the direction of its imports."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import tf_cluster_pass as tcp

PACKAGE = Path(tcp.__file__).parent

# A module may import from its own line, and from the lines above it.
LAYERS = [
    "arrays attributes device_names errors limits progress protos settings spelling text "
    "tf_internals units",
    "formats",
    "config",
    "graph",
    "analysis",
    "clustering placement",
    "planning",
    "rewriting",
    "backends",
    "reporting",
    "diagnostics",
    "pipeline",
    "runtime",
    "api",
    "cli __init__",
    "__main__",
]

PUBLIC_NAMES = """
    Backend BadInputError ClusterGraph ClusterPassError Config DoesNotFitError InternalError
    MalformedGraphError Operation OptimizeResult Report ShapeMismatchError UnsupportedGraphError
    WorkerError bench devices disable enable explain get_backend get_disabled_ops is_enabled
    is_logging_placement list_backends load optimize plan report_of reports rewrite set_backend
    set_disabled_ops start_logging_placement stop_logging_placement summary update_config verify
""".split()  # noqa: SIM905


def imports():
    """Each source file's path in the package, with each module or name that it imports."""
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (
                    (path.relative_to(PACKAGE), prefix + alias.name) for alias in node.names
                )


def test_the_public_names_are_pinned():
    assert sorted(tcp.__all__) == sorted(PUBLIC_NAMES)
    assert all(callable(getattr(tcp, name)) for name in PUBLIC_NAMES)


def test_type_checkers_see_the_same_names():
    stub = (PACKAGE / "__init__.pyi").read_text()
    assert sorted(re.findall(r" as (\w+)", stub)) == sorted(PUBLIC_NAMES)


def test_importing_the_package_does_not_import_tensorflow():
    program = "import sys, tf_cluster_pass; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_package_holds_its_types_and_templates():
    suffixes = {path.suffix for path in PACKAGE.rglob("*")}
    assert suffixes >= {".typed", ".pyi", ".html", ".css", ".js"}


def test_imports_run_one_way():
    level = {name: number for number, line in enumerate(LAYERS) for name in line.split()}
    level["__version__"] = 0
    upward = [
        (str(path), name)
        for path, name in imports()
        if name.startswith("tf_cluster_pass.")
        and level[name.split(".")[1]] > level[path.parts[0].removesuffix(".py")]
    ]
    assert upward == []


def test_one_module_imports_tensorflows_private_api():
    users = {str(path) for path, name in imports() if name.startswith("tensorflow.")}
    assert users == {"tf_internals.py"}


def test_the_search_needs_no_tensorflow():
    program = (
        "import sys, tf_cluster_pass.placement.search.solver; sys.exit('tensorflow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
