"""Submit a message, return an outcome."""
