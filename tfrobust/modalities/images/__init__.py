"""Images. Decoding processes import this package, so it imports nothing itself."""
