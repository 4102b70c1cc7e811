"""The server: it holds a plan, a model and what devices return. Read `loop.py` to follow a round."""
