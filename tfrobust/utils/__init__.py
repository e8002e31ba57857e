"""Helpers that know nothing of threats, methods or runs."""
