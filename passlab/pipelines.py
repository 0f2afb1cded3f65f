"""The built-in pipelines."""

from passlab.passes.pipelines import *  # noqa: F403
