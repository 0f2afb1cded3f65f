"""Finding out whether a pass is right, and where it is not."""
