"""The release, which all three distributions share."""

VERSION = "0.3.0"
