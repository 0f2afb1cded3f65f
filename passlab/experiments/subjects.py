"""The models and pipelines of an experiment, in the forms that people give them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from passlab.core.errors import PasslabError
from passlab.datasets.sources import DATASET
from passlab.graph.model import ModelLike, load
from passlab.passes import pipelines
from passlab.rewrite.manager import Manager
from passlab.rewrite.passes import as_pass


def named_models(models: Any) -> dict[str, ModelLike]:
    """One model, a list or a dict, as a dict. Files are left unread."""

    def name_of(source: ModelLike) -> str:
        if isinstance(source, str | os.PathLike):
            return Path(os.fspath(source).removeprefix(DATASET)).stem
        return load(source).name

    return _by_name(models, name_of, "model")


def named_pipelines(given: Any) -> dict[str, Manager]:
    """One pipeline, a list or a dict, as private copies. None is the default pipeline."""
    given = pipelines.default() if given is None else given
    named = _by_name(given, lambda each: as_manager(each).name, "pipeline")
    return {name: as_manager(each) for name, each in named.items()}


def _by_name(given: Any, name_of: Any, kind: str) -> dict[str, Any]:
    listed = given if isinstance(given, list | tuple) else [given]
    pairs = given.items() if isinstance(given, Mapping) else [(name_of(x), x) for x in listed]
    named = {str(name): item for name, item in pairs}
    if not named or len(named) < len(pairs):
        raise PasslabError(f"Give at least one {kind}, and a dict if any have the same name.")
    return named


def as_manager(passes: Any) -> Manager:
    """A private copy of a manager, or a manager around a pass or a list of passes."""
    if isinstance(passes, Manager):
        return passes.snapshot()
    if isinstance(passes, list | tuple):
        return Manager("passes", passes)
    item = as_pass(passes)
    manager = Manager(item.name, [item])
    manager.config.enable(item)
    return manager
