"""`compile`, the Program, and the devices that run plans."""
