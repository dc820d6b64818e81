"""Models of the rewards. `model.py` defines the interfaces."""
