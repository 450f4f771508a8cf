"""Signals that fill no table, and let the rules see more."""
