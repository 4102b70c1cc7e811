"""One federation, from its rows to its scores. Read `server.py` to follow a round."""
