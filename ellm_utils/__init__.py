"""Plumbing that the scripts share: nothing here is part of a method."""
