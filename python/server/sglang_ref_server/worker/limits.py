"""The most that one request may ask for. docs/reference/limits.md lists these."""

MESSAGE_BYTES = 256 << 20  # SGLang has the same limit.
HEADER_BYTES = 64 << 10  # HTTP/2 counts 32 bytes for each header, beside its name and value.
HEADERS = 128  # This bounds an HTTP request.
# A JSON body is parsed in one piece. These bound the time and the memory that it takes.
JSON_VALUES = 2**22
JSON_PARTS = 2**19  # Each list, object and member of an object is a part.
JSON_DEPTH = 128
IDLE_CONNECTION_SECONDS = 120  # Clients give up their own idle connections sooner.
# Gateways ping while idle, and upstream allows a ping every 10 s. Half leaves room for jitter.
CALLER_PING_SECONDS = 5
# The server pings a silent peer, and drops it if it does not answer. Its gRPC library answers
# for it, however slowly the program reads.
PEER_SILENCE_SECONDS = 30
PEER_ANSWER_SECONDS = 60
FIELD_BYTES = 16 << 20  # This bounds each of a message's fields, apart from images and tensors.
NAME_CHARS = 1024  # Every message of a reply repeats its id.
PATH_CHARS = 4096
SAMPLES = 1024
NEW_TOKENS = 2**32 - 1  # The context ends a sample long before.
TOP_LOGPROBS = 1024
REQUESTED_LOGPROBS = 4096
# These bound the logprobs that a request could produce, if each sample ran to its limit. One takes
# at most 8 bytes in a message and in memory, and a sample's complete is one message.
LOGPROBS_PER_SAMPLE = 2**24
LOGPROBS_PER_REQUEST = 2**27
LOGPROBS_PER_FRAME = 2**21  # This bounds a reply where each logprob is a message of its own.
NAMED_LOGPROBS_PER_FRAME = 2**19  # Here each has its token's text too, which gets 480 bytes.
# The samples of one HTTP request share a body, and so these limits, in equal parts.
BODY_SAMPLES = 4096
BODY_LOGPROBS = 2**23
BODY_HIDDEN_VALUES = 2**23
BODY_REPLY_BYTES = 512 << 20
STOP_STRINGS = 32  # SGLang has the same limit.
STOP_STRING_CHARS = 1024
BANNED_TOKENS = 4096  # This bounds all of a request's banned sequences together.
SEED = 2**31 - 1
HIDDEN_VALUES = 60_000_000  # With more, a complete would not fit one message.
EXPERT_IDS = 2**28  # The routed experts of one request take 1 GiB at most.
GRAMMAR_CHARS = 1_000_000
CUSTOM_PARAMS_BYTES = 4 << 20
CUSTOM_PARAMS_DEPTH = 24  # protobuf itself gives up at about 32.
UNREAD_TOKENS = 2048  # Beyond it a request is parked, until its reader has taken half.
PAIR_CHARS = 1_000_000
TEXT_CHARS = 4_000_000  # This bounds a prompt that the server tokenizes.
DETOKENIZED_IDS = 1_000_000
TOKENIZED_TEXTS = 65_536  # This bounds a batch, also of texts to be made from ids.
IMAGES = 64
IMAGE_BYTES = 32 << 20
IMAGE_FETCH_SECONDS = 10
VERSION_CHARS = 128
VERSIONS_TRAILER_CHARS = 6000  # Peers drop a call whose trailers pass 8 KiB.
ADAPTER_BYTES = 4096 << 20
TENSORS = 32_768  # This bounds an adapter, a broadcast, and the URLs of an update.
GROUPS = 16
WEIGHT_VALUES = 2**22  # This bounds the part of a weight that is read as text.
UPLOAD_SILENCE_SECONDS = 60
UPLOAD_SECONDS = 3600
UPLOAD_BYTES_OUT_OF_TURN = 4 << 20  # An upload needs no turn for its first bytes.
PACE_BYTES = 16 << 20  # A transfer that brings less in PACE_SECONDS gives way to one that waits.
PACE_SECONDS = 60
WEIGHTS_FETCH_SECONDS = 3600
SESSIONS = 4096
SESSION_TURNS = 4096
SESSION_BYTES = 128 << 20  # A token takes 4 bytes, and so does each value of an image's vectors.
ALL_SESSIONS_BYTES = 1024 << 20
SESSION_IDLE_SECONDS = 86_400
SESSION_DEFAULT_IDLE_SECONDS = 3600
CORPORA = 32  # Each is looked up for each draft.
CORPUS_FILE_BYTES = 1024 << 20
RULES = 10_000
SCRIPT_BYTES = 16 << 20
PATTERN_MEMORY_BYTES = 2 << 20  # RE2 gets this much for one prompt_regex.
PATTERN_INSTRUCTIONS = 1_000_000  # This bounds the programs of all of a script's patterns.
PROFILE_BYTES = 1 << 20
JOURNAL_CALLS = 10_000  # Beyond either of these two, the journal drops its oldest calls.
JOURNAL_BYTES = 16 << 20
JOURNAL_REPLY_BYTES = 64 << 20  # Beyond it, a read leaves out the older calls' messages.
JOURNAL_CALL_BYTES = 2 << 20  # The journal keeps only the id of a larger message.
KV_EVENT_HISTORY = 32_768  # A subscriber that is more blocks behind gets a snapshot.
DISK_CONFIG_CHARS = 8192
DISK_PENDING_BYTES = 256 << 20  # While this much waits to be written, evicted pages are lost.
DISK_LOADED_BYTES = 1024 << 20  # This bounds the KV that was read for requests that still wait.
DISK_READ_SECONDS = 5
DISK_SAVE_SECONDS = 10
