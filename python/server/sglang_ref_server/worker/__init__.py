"""What a worker does, on plain values. Front ends translate their messages to and from it."""
