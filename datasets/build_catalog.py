"""Downloads or exports the named models of the catalog, or all of them, into the cache."""

import sys

import passlab

if __name__ == "__main__":
    for name in sys.argv[1:] or passlab.datasets.names():
        print(passlab.datasets.load(name))
