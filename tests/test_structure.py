"""The rules of docs/architecture.md about what may know of what."""

import ast
import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

import pytest

from tests.processes import ROOT

LIBRARY = ROOT / "eagle"
PRIVATE = re.compile(r"torch\.ops|torch(\.\w+)*\._[a-zA-Z]|\bnumba\b|\bllvmlite\b|\bctypes\b|gomp|\bflash_attn\.")


def sources(library=LIBRARY):
    """(the package or top-level module, the file, its syntax tree) for all but the public front, `__init__.py`."""
    for path in sorted(library.rglob("*.py")):
        package = path.relative_to(library).parts[0].removesuffix(".py")
        if package != "__init__":
            yield package, path, ast.parse(path.read_text())


def imports_by_package(library):
    """Imports inside functions and for type checking count too."""
    imported = defaultdict(set)
    for package, path, tree in sources(library):
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            else:
                continue
            imported[package] |= {name.split(".")[1] for name in names if name.startswith("eagle.")} - {package}
    return imported


def test_no_packages_import_each_other_in_a_cycle():
    imported = imports_by_package(LIBRARY)
    assert "attention" in imported["backends"]
    TopologicalSorter(imported).prepare()


def test_that_check_finds_a_cycle_through_an_import_inside_a_function(tmp_path):
    (tmp_path / "one.py").write_text("from eagle import two")
    (tmp_path / "two").mkdir()
    (tmp_path / "two" / "part.py").write_text("def late():\n    import eagle.one")
    with pytest.raises(CycleError):
        TopologicalSorter(imports_by_package(tmp_path)).prepare()


def test_only_the_methods_know_their_own_names():
    """The default of `head.kind` is the one other mention."""
    mentions = [
        (path.name, node.value)
        for package, path, tree in sources()
        for node in ast.walk(tree)
        if package != "methods" and isinstance(node, ast.Constant) and node.value in ("eagle1", "eagle3")
    ]
    assert mentions == [("config.py", "eagle3")]
    for package, path, _ in sources():
        assert package == "methods" or not re.search(r"methods\.eagle|\bEagle[13]", path.read_text()), path


def test_only_the_backends_use_private_torch_numba_or_libgomp():
    users = {package for package, path, _ in sources() if PRIVATE.search(path.read_text())}
    assert users == {"backends"}
