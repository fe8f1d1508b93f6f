"""Codecs between our types and the bytes of each protocol. Protobuf messages stay in here."""
