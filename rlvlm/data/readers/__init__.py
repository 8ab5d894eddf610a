"""Each file format, as a table of records."""
