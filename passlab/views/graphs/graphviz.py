"""Runs Graphviz on DOT text. As a script it is a filter, which can be stopped at any time."""

import sys

import pygraphviz


def lay_out(dot: str) -> str:
    graph = pygraphviz.AGraph(string=dot)
    try:
        return str(graph.draw(format="json0", prog="dot").decode())
    finally:
        graph.close()


if __name__ == "__main__":
    sys.stdout.write(lay_out(sys.stdin.read()))
