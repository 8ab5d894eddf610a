"""Reads each file format as a table of records."""
