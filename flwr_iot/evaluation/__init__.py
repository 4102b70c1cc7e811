"""What only a simulation can know: test scores, baselines and the verdict. Training never sees any of it."""
