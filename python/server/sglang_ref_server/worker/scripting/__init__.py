"""What stands between the engine and a caller under test: the script, and the journal."""
