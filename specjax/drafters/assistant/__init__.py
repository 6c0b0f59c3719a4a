"""Gemma 4's assistant."""
