"""From a graph to a plan: fusion, layouts, views, memory and the choice of implementations."""
