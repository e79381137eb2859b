"""Every bound on what a peer may send. docs/limits.md lists them for users."""

MESSAGE_BYTES = 32 << 20
REQUEST_ITEMS = 1 << 15
REQUEST_TEXT_BYTES = 5 << 20
ARRAY_ITEMS = 1 << 20
HANDSHAKE_BYTES = 1024
HANDSHAKE_SECONDS = 10.0
CONNECTIONS = 4096
UNPROVED_CONNECTIONS = 1024
WATCHED_CONNECTIONS = 16384
TAGGED_CALLS = 1024
NAMENODES = 3
HOLDS = 1 << 18

PATH_BYTES = 4096
NAME_BYTES = 255
PATH_DEPTH = 256
LABEL_LENGTH = 253

SMALL_VALUE = 16 << 10
ATTRS_BYTES = 4 << 10
BATCH = 1024
SHORT_BATCH = 128
PAGE_OF_BLOCKS = 256
FILE_BLOCKS = 1 << 20
FILE_BYTES = 1 << 50
# A copy's runs, and its stamp, must fit one sendmsg, which takes 1024 buffers.
COPY_RUNS = 1000

BACKED_DIRECTORIES = 256
# Among so many uploads of others to one key, that of a killed backing server is still found.
OTHER_UPLOADS = 16
LOADS = 256
PINS = 16384
EVICTABLE_DIRECTORIES = 1024

SPLITS = 1 << 20
DELIMITER_BYTES = 256

MIN_BLOCK_SIZE = 64 << 10
MAX_BLOCK_SIZE = 64 << 20
MIN_CAPACITY = 1 << 20
MAX_CAPACITY = 1 << 50
REPLICATION = 8
TIER = 15
TTL_SECONDS = 100 * 365 * 86400

# A process that lives but cannot renew its leases keeps them for this long.
PAUSE_SECONDS = 900.0

# A server remembers a call's outcome for longer than any client repeats the call.
RETRY_SECONDS = 600.0
REMEMBER_SECONDS = 2 * RETRY_SECONDS
