"""The torch runner. Nothing outside this package imports torch."""
