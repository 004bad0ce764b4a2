"""The page and the HTTP API. They have no rules of their own."""
