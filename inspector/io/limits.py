"""What a file may ask for. Each limit is well above real use; docs/damage.md lists them."""

EVENTS = 50_000_000
BLOCKS = 1_000_000
RANK = 64
ELEMENTS = 1 << 40  # of a logged tensor
COMPUTED_BYTES = 4 << 30  # of a tensor that the replay makes
NODES = 1_000_000
VALUES = 10_000_000  # that a program holds or its instructions name
NESTING = 32  # of graphs, and of containers of tensors
LEAVES = 1_000_000  # in one such container
LOOP_PASSES = 100_000  # in one replay
UNPACKED_BYTES = 2 << 30
LOG_BYTES = 256 << 20
FILES = 2000

# A file that is read into memory may unpack to this many times its size, and a small one to this many bytes.
EXPANSION, ALWAYS_UNPACKED = 100, 64 << 20
