"""A trained model, and all that it needs to score raw readings."""
