"""The shape of the source, as docs/architecture.md describes it. It needs no build."""

import graphlib
import itertools
import re
import subprocess

import pytest
from harness import ROOT
from harness.imports import imports

CRATE_ROOTS = subprocess.check_output(["git", "ls-files", "*/lib.rs", "*/main.rs"], cwd=ROOT, text=True).split()
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()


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


@pytest.mark.parametrize("folder", ["s3-gateway/src/", "s3-gateway/store/src/"])
def test_no_import_points_up_from_a_floor(folder):
    table = ARCHITECTURE.split(f"The floors of `{folder}`")[1].split("\n## ")[0]
    floors = re.findall(r"^\| `(\w+)", table, re.MULTILINE)
    # The crate's root only re-exports, and the parsers' fuzz targets reach into every floor.
    heights = {name: height for height, name in enumerate([*floors, "parsers"])}
    between_floors = [pair for pair in imports(ROOT / folder / "lib.rs") if all(pair)]
    assert len(between_floors) > 100
    assert [(lower, upper) for lower, upper in between_floors if heights[lower[0]] < heights[upper[0]]] == []


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_guide_a_newcomer_exist(page):
    files = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).split()
    named = re.findall(r"`([\w/.-]+(?:/|\.rs|\.py|\.md))`", (ROOT / page).read_text())
    assert len(named) > 10
    assert [name for name in named if not any(f"/{name}" in f"/{file}" for file in files)] == []
