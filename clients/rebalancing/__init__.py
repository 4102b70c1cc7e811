"""Samplers that make a client's classes equal."""
