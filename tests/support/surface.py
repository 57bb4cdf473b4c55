"""Compares a module of ours with a pybind11 one, of which we have the names and the signature lines."""

import inspect
import re

DESCRIBE = """
import inspect, json, amdinfer, amdinfer.pre_post, amdinfer.testing

def describe(owner, path):
    for name, member in vars(owner).items():
        member = getattr(owner, name)
        if name.startswith("_") and name not in ("__init__", "__len__", "__iter__", "__eq__"):
            continue
        if hasattr(owner, "__members__") and name not in owner.__members__:
            continue
        if inspect.ismodule(member):
            if member.__name__.endswith(("pre_post", "testing")) and not path:
                yield from describe(member, [name])
            continue
        text = f"{name}{inspect.signature(member)}" if inspect.isfunction(member) else member.__doc__
        yield ".".join([*path, name]), text if inspect.isroutine(member) else ""
        if inspect.isclass(member):
            yield from describe(member, [*path, name])

print(json.dumps(dict(describe(amdinfer, []))))
"""
"""A program that prints each public name of amdinfer, with its signature lines."""


def overloads(name, text):
    """For each signature of `name` in `text`: its parameters' names, and how many need a value."""
    for listed in re.findall(rf"^(?:\d+\. )?{name}\((.*?)\)(?: (?:->|→) .*)?$", text or "", re.MULTILINE):
        while listed != (flat := re.sub(r"\[[^][]*\]|\([^()]*\)|<[^<>]*>", "", listed)):
            listed = flat
        parts = [part.strip() for part in listed.split(",") if part.strip()]
        if not any(part.startswith("*") for part in parts):
            parts = [part for part in parts if not re.match(r"self\b", part)]
            yield [re.match(r"\w+", part)[0] for part in parts], sum("=" not in part for part in parts)


def differences(module, described):
    """The names that `module` lacks, and the documented calls that its functions would refuse."""
    for path, text in described.items():
        *owners, name = path.split(".")
        try:
            owner = module
            for step in owners:
                owner = getattr(owner, step)
            member = getattr(owner, name)
        except AttributeError:
            yield path
            continue
        for names, required in overloads(name, text):
            signature = inspect.signature(member)
            this = [None] * (next(iter(signature.parameters), "") == "self")
            calls = [(names, []), (names[:required], [])]
            if len(set(names)) == len(names) and not any(re.fullmatch(r"arg\d+", each) for each in names):
                calls += [([], names), ([], names[:required])]
            try:
                for positional, keywords in calls:
                    signature.bind(*this, *positional, **dict.fromkeys(keywords))
            except TypeError:
                yield f"{path}({', '.join(names)})"
