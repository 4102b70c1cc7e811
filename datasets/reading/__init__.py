"""Files, folders and DataFrames, read as columns of numbers and words."""
