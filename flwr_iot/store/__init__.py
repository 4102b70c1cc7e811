"""A run's folder: its files, its checkpoint, and those of earlier formats."""
