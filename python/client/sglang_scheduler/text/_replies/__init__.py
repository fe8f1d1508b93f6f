"""The formats of chat replies, which are data, and what `ChatParser` needs to interpret them."""
