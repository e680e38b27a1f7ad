"""Handlers shipped as a package, so that a config names them and holds no code."""
