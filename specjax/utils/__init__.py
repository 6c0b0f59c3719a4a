"""Errors, checks of values, atomic files, paths and signals."""
