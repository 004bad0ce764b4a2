"""All SQL that Python runs."""
