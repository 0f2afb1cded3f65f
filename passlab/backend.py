"""ONNX's backend interface."""

from passlab.devices.backend import *  # noqa: F403
