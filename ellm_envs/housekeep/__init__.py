"""The Housekeep simulator and its data."""
