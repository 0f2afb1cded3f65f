"""Models to experiment on. The `tiny_` ones come with passlab; the rest are fetched and cached."""

from passlab.datasets.sources import catalog, load, names, path

__all__ = ["catalog", "load", "names", "path"]
