"""The order of the package's layers, and the checks of its source against that order."""

import ast
import graphlib
import re

# From the bottom up. Each name is a folder or module at the top of the package. It may use the
# names on its own line and on earlier lines.
LAYERS = [
    ["_torch"],
    ["_trees"],
    ["_workers"],
    ["_devices"],
    ["_layout", "_mesh", "_shards", "_display", "_spans", "_trace", "_alerts"],
    ["_comm"],
    ["_partition"],
    ["_lanes"],
    ["_threads", "distributed"],
    ["_backends"],
    ["_collectives", "_sharding"],
    [
        "_moves",
        "_maps",
        "_prefetch",
        "_functional",
        "_training",
        "_checkpoint",
        "testing",
        "_testing",
    ],
    ["__init__"],
]
# What the order would allow, but is forbidden all the same.
KEPT_APART = {
    "_threads": {"distributed"},
    "distributed": {"_threads"},
    "_collectives": {"_threads", "distributed", "_backends"},
}
# The objects through which one layer reaches another. As `Any`, mypy would not check their use.
TYPED_NAMES = re.compile(
    r"_*((parent|outer|inner|own|other|current|this|open)_)?"
    r"(lane|call|backend|communicator|reducer|connection|transport|rendezvous|executor)s?"
)
_HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}
_DYNAMIC_IMPORTS = "importlib.import_module", "__import__", "sys.modules"
# A named tuple's methods are public, despite their underscore.
_PRIVATE_TORCH = re.compile(r"torch(\.\w+)*\._(?!(make|replace|asdict|fields)$)[a-zA-Z]")


def part_of(module):
    return [*module.split("."), "__init__"][1]


def may_use(user, used):
    """Whether one module may import another. A module in no layer is `unplaced`'s to report."""
    user, used = part_of(user), part_of(used)
    if user not in _HEIGHTS or used not in _HEIGHTS:
        return True
    return _HEIGHTS[used] <= _HEIGHTS[user] and used not in KEPT_APART.get(user, ())


def unplaced(package):
    return [source.name for source in package if part_of(source.name) not in _HEIGHTS]


def _imports(package, source):
    """Each node that imports a module of the package, and that module."""
    for node in source.nodes:
        names = [loaded for _, _, loaded in source.imported_by(node)]
        match node:
            case ast.Call(how, [ast.Constant(name), *_]) | ast.Subscript(how, ast.Constant(name)):
                if (source.full_name(how) or ast.unparse(how)) in _DYNAMIC_IMPORTS:
                    names.append(name)
        for module in dict.fromkeys(map(package.module_of, names)):
            if module and module != source.name:
                yield node, module


def upward_imports(package):
    return [
        f"{package.where(source, node)} imports {module}"
        for source in package
        for node, module in _imports(package, source)
        if not may_use(source.name, module)
    ]


def import_cycle(package):
    """Modules that import each other, if any do. Imports that only mypy reads do not count."""
    graph = {}
    for source in package:
        for_mypy = {
            inner
            for node in source.nodes
            if isinstance(node, ast.If) and source.full_name(node.test) == "typing.TYPE_CHECKING"
            for statement in node.body
            for inner in ast.walk(statement)
        }
        graph[source.name] = {m for node, m in _imports(package, source) if node not in for_mypy}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def _annotations(source):
    """Each name that is given a type, with that type. A function's is the type of its result."""
    for node in source.nodes:
        match node:
            case ast.FunctionDef(name="call", decorator_list=decorators):
                if "property" in map(ast.unparse, decorators):  # Otherwise it is the verb.
                    yield node, "call", node.returns
            case ast.arg(name, annotation) | ast.FunctionDef(name=name, returns=annotation):
                yield node, name, annotation
            case ast.AnnAssign(ast.Name(name) | ast.Attribute(attr=name), annotation):
                yield node, name, annotation
            case ast.Call(cast, [annotation, ast.Name(name) | ast.Attribute(attr=name)]):
                if source.full_name(cast) == "typing.cast":
                    yield node, name, annotation


def _is_any(package, source, annotation):
    """Whether a type is `Any`, a union with it, or a container of it. A callable is not."""
    match annotation:
        case ast.Constant(str(text)):
            parts = [ast.parse(text, mode="eval").body]
        case ast.BinOp(left, _, right):
            parts = [left, right]
        case ast.Tuple(items):
            parts = items
        case ast.Subscript(generic, arguments):
            name = ast.unparse(generic).rpartition(".")[2]
            parts = [] if name in ("Callable", "Literal") else [arguments]
        case _:
            return package.definition(source, annotation) in ("typing.Any", "typing_extensions.Any")
    return any(_is_any(package, source, part) for part in parts)


def untyped_objects(package):
    return [
        f"{package.where(source, node)} {name} is {ast.unparse(annotation)}"
        for source in package
        for node, name, annotation in _annotations(source)
        if TYPED_NAMES.fullmatch(name) and _is_any(package, source, annotation)
    ]


def private_torch_names(package):
    """The uses of a private name of torch's outside `_torch`."""
    found = set()
    for source in package:
        if part_of(source.name) != "_torch":
            for node in source.nodes:
                names = [loaded for _, _, loaded in source.imported_by(node)]
                names.append(source.full_name(node) or "")
                if isinstance(node, ast.Constant):
                    names.append(str(node.value))
                if any(map(_PRIVATE_TORCH.match, names)):
                    found.add(package.where(source, node))
    return sorted(found)


def _patched(source, node):
    """The full name of the object that a node changes, if it changes an imported one."""
    match node:
        case ast.Attribute(owner, _, ast.Store() | ast.Del()):
            return source.full_name(owner)
        case ast.Call(ast.Name("setattr" | "delattr"), [owner, *_]):
            return source.full_name(owner)
        case ast.Call(function) if source.full_name(function) == "torch.library.Library":
            return "torch.library"


def stray_patches(package):
    """The lines outside `_torch/patches` that assign to a part of torch or register kernels."""
    return [
        f"{package.where(source, node)} patches {name}"
        for source in package
        if not f"{source.name}.".startswith(f"{package.name}._torch.patches.")
        for node in source.nodes
        if (name := _patched(source, node) or "").partition(".")[0] == "torch"
    ]
