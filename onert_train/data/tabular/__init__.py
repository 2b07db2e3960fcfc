"""Tabular data: the reader for CSV and JSON records, and tables of numeric features."""
