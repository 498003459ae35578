"""The largest inputs that the pass takes. Each is well above what real models need."""

MAX_PROTO_BYTES = 2**31 - 1  # protobuf's own limit
MAX_TEXT_MODEL_BYTES = 2**29  # text parses about 100 times slower than binary
MAX_CONFIG_BYTES = 2**24
MAX_NODES = 5_000_000  # in a model, its functions included
MAX_NESTING_DEPTH = 500  # of calls, and of loops
MAX_EXPANDED_NODES = 5_000_000  # with every call replaced by its body
MAX_NODE_TENSORS = 5_000_000  # inputs or outputs of one node
