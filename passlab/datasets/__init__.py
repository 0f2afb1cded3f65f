"""Models to experiment on. The `tiny_` ones come with passlab; the rest are fetched and cached."""

from passlab.datasets.sources import catalog, is_ready, load, names, path

__all__ = ["catalog", "is_ready", "load", "names", "path"]
