"""From a user's files and tables to a `Log` or a frame."""
