"""The codecs for the engines' own services, which take text and draw one sample for each call."""
