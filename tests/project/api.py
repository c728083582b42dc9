"""The public API as lines of text, and how two such lists differ.

A line is a function, class or method with its signature, or else the name of an attribute.
"""

import ast
import inspect
from typing import NamedTuple

import fpar
from tests.helpers import public_names

# Besides these, a method is public unless its name starts with an underscore.
_PUBLIC_UNDERSCORED = {
    *("__call__", "__contains__", "__getitem__", "__iter__", "__len__", "__next__"),
    *("__enter__", "__exit__", "__reversed__", "_repr_html_"),
}


class Parameter(NamedTuple):
    name: str  # With one or two stars if it is variadic.
    position: int | None
    by_name: bool
    default: str | None


def current():
    values = dict(public_names())
    classes = {name: value for name, value in values.items() if inspect.isclass(value)}
    # The user gets these from a function, and never names their classes.
    classes["fpar.trace.result"] = type(fpar.trace())
    classes["fpar.prefetch.result"] = type(fpar.prefetch([], ["cpu"]))
    lines = [f"{name}{_signature(value)}" for name, value in values.items()]
    return lines + [line for name, kind in classes.items() for line in members(name, kind)]


def members(name, kind):
    for member in dir(kind):
        if member in _PUBLIC_UNDERSCORED:
            yield f"{name}.{member}"  # Python and Jupyter fix their arguments.
        elif not member.startswith("_"):
            value = getattr(kind, member)
            yield f"{name}.{member}{_signature(value) if inspect.isroutine(value) else ''}"


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def _parse(line):
    """The name, and its parameters by name. An attribute has None."""
    name, bracket, rest = line.partition("(")
    if not bracket:
        return name, None
    args = ast.parse(f"def f({rest}: pass").body[0].args
    text = lambda default: default and ast.unparse(default)
    positional = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    found = [
        Parameter(arg.arg, i, arg in args.args, text(default))
        for i, (arg, default) in enumerate(zip(positional, defaults))
    ]
    if args.vararg:
        found.append(Parameter("*args", len(positional), False, "()"))
    for arg, default in zip(args.kwonlyargs, args.kw_defaults):
        found.append(Parameter(arg.arg, None, True, text(default)))
    if args.kwarg:
        found.append(Parameter("**kwargs", None, False, "{}"))
    return name, {parameter.name: parameter for parameter in found}


def _breaks(old, new):
    if old is None or new is None:
        if old is not new:
            yield "it has changed between an attribute and a function"
        return
    for name, before in old.items():
        if (after := new.get(name)) is None:
            yield f"{name} was removed or renamed"
        elif before.position not in (None, after.position):
            yield f"{name} is no longer at position {before.position}"
        elif before.by_name and not after.by_name:
            yield f"{name} can no longer be passed by name"
        elif before.default not in (None, after.default):
            yield f"the default of {name} was {before.default}, and is {after.default or 'gone'}"
    for name, after in new.items():
        if name not in old and after.default is None:
            yield f"{name} is new and required"


def differences(stored, current):
    """A message for each break, or if there is none, for each addition."""
    old, new = dict(map(_parse, stored)), dict(map(_parse, current))
    breaks = [f"{name} was removed or renamed" for name in old if name not in new]
    breaks += [f"{n}: {what}" for n in old if n in new for what in _breaks(old[n], new[n])]
    if breaks:
        return [f"This is a break for existing programs. {what}." for what in breaks]
    added = [line for line in current if line not in stored]
    return [f"This is an addition. Add it to tests/stored/api.txt: {line}" for line in added]
