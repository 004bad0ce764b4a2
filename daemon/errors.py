"""The error that a person can fix."""


class UserError(Exception):
    """Shown as one line with a non-zero exit, never as a traceback."""
