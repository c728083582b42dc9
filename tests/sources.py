"""Read a package's source without importing it, and resolve the names that it imports."""

import ast
import importlib.util
from functools import cached_property
from pathlib import Path


class Source:
    """One module. `name` is its full dotted name."""

    def __init__(self, name, path):
        self.name, self.path, self.text = name, path, path.read_text(encoding="utf-8")
        self.tree = ast.parse(self.text)
        self.nodes = list(ast.walk(self.tree))

    def imported_by(self, node):
        """For each name that an import statement binds: it, what it means, and what is loaded."""
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield alias.asname or top, alias.name if alias.asname else top, alias.name
        elif isinstance(node, ast.ImportFrom):
            package = self.name if self.path.stem == "__init__" else self.name.rpartition(".")[0]
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                full = f"{module}.{alias.name}"
                yield alias.asname or alias.name, full, full

    @cached_property
    def bindings(self):
        """The full name behind each import, top-level definition and top-level alias."""
        found = {name: full for node in self.nodes for name, full, _ in self.imported_by(node)}
        for node in self.tree.body:
            match node:
                case ast.FunctionDef(name) | ast.ClassDef(name):
                    found[name] = f"{self.name}.{name}"
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    if full := _full_name(value, found):
                        found[name] = full
        return found

    def full_name(self, node):
        """What a name or a chain of attributes means, if it starts from one of the `bindings`."""
        return _full_name(node, self.bindings)


def _full_name(node, bindings):
    if isinstance(node, ast.Attribute) and (owner := _full_name(node.value, bindings)):
        return f"{owner}.{node.attr}"
    return bindings.get(node.id) if isinstance(node, ast.Name) else None


class Package:
    """The modules in a folder, by name."""

    def __init__(self, folder):
        self.folder, self.name, self.sources = Path(folder), Path(folder).name, {}
        for path in sorted(self.folder.rglob("*.py")):
            parts = path.relative_to(self.folder.parent).with_suffix("").parts
            name = ".".join(parts).removesuffix(".__init__")
            self.sources[name] = Source(name, path)

    def __iter__(self):
        return iter(self.sources.values())

    def module_of(self, full_name):
        """The longest start of a dotted name that is a module here, or else ""."""
        while full_name and full_name not in self.sources:
            full_name = full_name.rpartition(".")[0]
        return full_name

    def definition(self, source, node):
        """The full name of what an expression means, followed through modules that pass it on."""
        full, seen = source.full_name(node), set()
        while full and full not in seen and (module := self.module_of(full)):
            seen.add(full)
            first, dot, rest = full[len(module) + 1 :].partition(".")
            if first in (bindings := self.sources[module].bindings):
                full = bindings[first] + dot + rest
        return full

    def where(self, source, node):
        return f"{source.path.relative_to(self.folder.parent)}:{node.lineno}"
