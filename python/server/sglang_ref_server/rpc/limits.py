"""The most that one request may ask for. docs/server.md lists these."""

MESSAGE_BYTES = 256 << 20  # As upstream.
REQUEST_ID_CHARS = 1024  # Every message of the reply repeats it.
SAMPLES = 1024
TOP_LOGPROBS = 1024
REQUESTED_LOGPROBS = 4096
# Logprobs that a request could produce, if each sample ran to its limit. One takes at most 8 bytes
# in a message and in memory, and a sample's complete is one message.
LOGPROBS_PER_SAMPLE = 2**24
LOGPROBS_PER_REQUEST = 2**27
STOP_STRINGS = 32  # As upstream.
STOP_STRING_CHARS = 1024
SEED = 2**31 - 1
