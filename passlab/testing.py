"""Helpers for your own pytest files."""

from passlab.checks.testing import *  # noqa: F403
