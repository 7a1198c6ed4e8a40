"""The numeric contract, checked through the Python package against an independent oracle."""
