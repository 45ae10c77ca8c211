"""The shape of the source, as docs/architecture.md describes it. It needs no build."""

import graphlib
import itertools
import subprocess

import pytest
from harness import ROOT
from harness.imports import imports

CRATE_ROOTS = subprocess.check_output(["git", "ls-files", "*/lib.rs", "*/main.rs"], cwd=ROOT, text=True).split()


def find_circle(root_file):
    """The imports that close a circle between the files and folders of one folder, or an empty list."""
    graph = graphlib.TopologicalSorter()
    examples = {}
    for importer, imported in imports(root_file):
        depth = next(depth for depth in itertools.count() if importer[:depth] != imported[:depth])
        siblings = (importer[:depth], imported[:depth])
        # The folder is part of a node's name, so that its mod.rs differs from the folder as a whole.
        source, destination = ((depth, name) for name in siblings)
        graph.add(destination, source)
        examples[source, destination] = " imports ".join("::".join(name) or "crate" for name in (importer, imported))
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        return [examples[pair] for pair in itertools.pairwise(error.args[1])]
    return []


@pytest.mark.parametrize("root_file", CRATE_ROOTS)
def test_no_imports_form_a_circle(root_file):
    circle = find_circle(ROOT / root_file)
    assert not circle, "; ".join(circle)


@pytest.mark.parametrize(
    ("closing_line", "is_circle"),
    [
        ("use crate::upper::Upper;", True),
        ("use super::{Exported as Other, lower::{self}};", True),
        ("fn f() { assert!(crate::upper::leaf::IS_SET); }", True),
        ("use crate::upper::sibling::Unrelated;", True),
        ("// use crate::upper::Upper;", False),
        ("#[cfg(test)]\nmod tests {\n    use crate::upper::Upper;\n}", False),
    ],
)
def test_a_circle_is_found_however_it_is_spelt(tmp_path, closing_line, is_circle):
    files = {
        "lib.rs": "mod lower;\nmod upper;\npub use upper::Upper as Exported;",
        "lower.rs": closing_line,
        "upper/mod.rs": "pub mod leaf;\npub mod sibling;\npub use leaf::Upper;",
        "upper/leaf.rs": "use crate::lower::Lower;",
        "upper/sibling.rs": "",
    }
    (tmp_path / "upper").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert bool(find_circle(tmp_path / "lib.rs")) == is_circle
