"""Which module of a Rust crate imports which, read from the source. A module is a tuple of names; the root is ()."""

import re
from dataclasses import dataclass, field

from pygments.lexers import RustLexer
from pygments.token import Comment, String

CHILD = re.compile(r"\bmod (\w+);")
# A file that is borrowed from another crate is checked there.
BORROWED_MODULE = re.compile(r'#\[path = "\.\./[^"]+"\]\s*mod \w+;')
USE = re.compile(r"(\bpub(?:\([\w: ]+\))? )?\buse ([^;]+);")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")
INLINE_MODULE = re.compile(r"\bmod \w+ \{\n.*?\n\}", re.DOTALL)
TEST_MODULE = re.compile(r"#\[cfg\(test\)\]\s*(?:pub\S* )?mod \w+(?:;| \{\n.*?\n\})", re.DOTALL)


@dataclass
class Module:
    # Every path that its code names.
    paths: list = field(default_factory=list)
    # The path behind each name that a `use` brings in or passes on.
    aliases: dict = field(default_factory=dict)


def code_of(file):
    """The text of a file without its test modules, borrowed modules, comments and strings."""
    own_text = BORROWED_MODULE.sub("", file.read_text())
    tokens = RustLexer().get_tokens(TEST_MODULE.sub("", own_text))
    code = "".join(text for kind, text in tokens if kind not in Comment and kind not in String)
    # An inline module counts as part of its file.
    return INLINE_MODULE.sub(lambda module: re.sub(r"(?<!::)\bsuper::", "self::", module[0]), code)


def flatten(tree):
    """`a::{b, c as d}` gives `a::b` and `a::c as d`."""
    innermost_group = re.compile(r"([\w:]*)\{([^{}]*)\}")

    def distribute(group):
        return ",".join(group[1] + leaf.strip() for leaf in group[2].split(",") if leaf.strip())

    while "{" in tree:
        tree = innermost_group.sub(distribute, tree)
    return tree.split(",")


def read_modules(file, name=()):
    """The module in this file, and all below it, by name."""
    code = code_of(file)
    module = Module()
    for is_passed_on, tree in USE.findall(code):
        for leaf in flatten(tree):
            text, _, alias = leaf.partition(" as ")
            path = tuple(text.removesuffix("::self").split("::"))
            module.aliases[alias or path[-1]] = path
            if not is_passed_on:
                module.paths.append(path)
    module.paths += [tuple(text.split("::")) for text in PATH.findall(USE.sub("", code))]

    modules = {name: module}
    folder = file.parent if file.stem in ("lib", "main", "mod") else file.with_suffix("")
    for child in CHILD.findall(code):
        (child_file,) = (path for path in (folder / f"{child}.rs", folder / child / "mod.rs") if path.exists())
        modules |= read_modules(child_file, (*name, child))
    return modules


def home_of(path, name, modules):
    """The module that defines what `path` means in module `name`. For another crate's item, that is `name` itself."""
    first, *rest = path
    alias = modules[name].aliases.get(first)
    if first == "crate":
        step = ()
    elif first == "super":
        step = name[:-1]
    elif first == "self":
        step = name
    elif (*name, first) in modules:
        step = (*name, first)
    elif alias and alias[0] != first and alias != ("self", first):
        return home_of((*alias, *rest), name, modules)
    else:
        return name
    return home_of(rest, step, modules) if rest else step


def imports(root_file):
    """Pairs of importer and imported. A re-export is followed to the module that defines the item."""
    modules = read_modules(root_file)
    pairs = {(name, home_of(path, name, modules)) for name, module in modules.items() for path in module.paths}
    # A module of nothing but re-exports, named to reach them, is a door and no dependency.
    doors = {name for name, module in modules.items() if module.aliases and not module.paths}
    return sorted(
        (importer, imported) for importer, imported in pairs if importer != imported and imported not in doors
    )
