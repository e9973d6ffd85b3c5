"""Everything that an earlier release stored, as the data of today. No other module knows an old format."""
