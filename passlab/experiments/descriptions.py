"""A pipeline as plain data, and the way back. Only `rebuild` with `allow_code` runs any of it."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from typing import Any

from passlab import passes
from passlab.core.errors import PasslabError
from passlab.experiments.user_code import own_source, standalone_source
from passlab.passes import catalog
from passlab.rewrite.driver import RuleSet
from passlab.rewrite.manager import Manager
from passlab.rewrite.passes import Pass, as_pass

Description = dict[str, Any]


def describe(item: Pass) -> Description:
    """Built-in passes go by name. A user's own go with their source."""
    named: Description = {"name": item.name}
    if item is catalog().get(item.name):
        return named | {"kind": "builtin"}
    if isinstance(item, Manager):
        vetoes = item.config._predicates.items()
        return named | {
            "kind": "manager",
            "repeat": item.repeat,
            "max_rounds": item.max_rounds,
            "members": [describe(each) | {"enabled": on} for each, on in item.members()],
            "config": dict(item.config._enabled),
            "skip_if": [{"name": "skip_if", "pass": name} | _code(test) for name, test in vetoes],
        }
    if type(item) is RuleSet:
        return named | {"kind": "rule_set", "members": list(map(describe, item.rules))}
    if hasattr(item, "function"):
        return named | _code(item)
    cls, options = type(item), repr(vars(item))
    try:
        ast.literal_eval(options)
    except (ValueError, SyntaxError):
        source = "" if cls.__module__.startswith("passlab.") else own_source(cls)
        return named | {"kind": "code", "source": source, "defines": None}
    if cls.__module__.startswith(f"{passes.__name__}."):
        home = {"module": cls.__module__, "class": cls.__name__}
        return named | {"kind": "builtin_class", "options": options} | home
    return named | _code(cls) | {"options": options}


def _code(item: Any) -> Description:
    """`defines` is the name that the source binds, or None if the source is not all there."""
    source, defines = standalone_source(item) or (own_source(item), None)
    return {"kind": "code", "source": source, "defines": defines}


def user_code(description: Description) -> Iterator[Description]:
    """The parts that are not passlab's own."""
    if description["kind"] == "code":
        yield description
    for inner in (*description.get("members", ()), *description.get("skip_if", ())):
        yield from user_code(inner)


def rebuild(description: Description, allow_code: bool = False) -> Pass:
    name, kind = description["name"], description["kind"]
    members = [rebuild(each, allow_code) for each in description.get("members", ())]
    if kind == "builtin":
        return as_pass(str(name))
    if kind == "rule_set":
        return RuleSet(name, members)  # type: ignore[arg-type]
    if kind == "manager":
        manager = Manager(name, repeat=description["repeat"], max_rounds=description["max_rounds"])
        for member, described in zip(members, description["members"], strict=True):
            manager.add(member, described["enabled"])
        manager.config._enabled.update(description["config"])
        for veto in description["skip_if"]:
            manager.config.skip_if(_executed(veto, allow_code), *filter(None, [veto["pass"]]))
        return manager
    made = _builtin_class(description) if kind != "code" else _executed(description, allow_code)
    if "options" not in description:
        return as_pass(made)
    item: Pass = object.__new__(made)
    vars(item).update(ast.literal_eval(description["options"]))
    return item


def _builtin_class(description: Description) -> type[Pass]:
    module, name = description["module"], description["class"]
    found = passes.find(name, module.rpartition(".")[2])
    if not isinstance(found, type):
        raise PasslabError(f"This version of passlab has no pass {module}.{name}.")
    return found


def _executed(description: Description, allow_code: bool) -> Any:
    name, source = description["name"], description["source"]
    if description["defines"] is None:
        raise PasslabError(
            f"The source of {name!r} was not recorded in full. Give the pipeline in `pipelines`."
        )
    if not allow_code:
        raise PasslabError(
            f"{name!r} is Python code from the report's author. Read it in the manifest, and if "
            "you trust it, rerun with --allow-code (allow_code=True)."
        )
    scope: dict[str, Any] = {"__name__": "__main__"}
    filename = f"<recorded pass {hash(source):x}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    try:
        exec(compile(source, filename, "exec"), scope)
        return scope[description["defines"]]
    except Exception as error:
        raise PasslabError(f"The source of {name!r} does not run here: {error!r}") from error
