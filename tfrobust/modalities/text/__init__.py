"""Messages and other free text, for a detector that withstands edits."""
