"""The one way up: conveniences that a low layer offers and a higher one implements."""

from __future__ import annotations

import pkgutil
from typing import Any

HOOKS = {
    "builtin_passes": "passlab.passes:catalog",
    "blame": "passlab.checks.blame:verify_run",
    "check_rule": "passlab.checks.rule_check:check_rule",
    "display": "passlab.views.display:mime_bundle",
    "plot": "passlab.views.charts:plot",
    "save_rewrites": "passlab.passes.replaying:save_rewrites",
    "show": "passlab.views.display:show",
    "traceback": "passlab.views.display:traceback_with_picture",
    "svg": "passlab.views.drawing:model_svg",
}


def call(hook: str, *args: Any, **kwargs: Any) -> Any:
    """Calls a hook, importing its module on first use."""
    return pkgutil.resolve_name(HOOKS[hook])(*args, **kwargs)


class Displayable:
    """Draws itself when it is the last line of a notebook cell."""

    def _ipython_display_(self) -> None:
        call("show", self)

    def _repr_mimebundle_(self, **_: Any) -> Any:
        return call("display", self)
