//! The sizes past which input is refused. Each keeps memory bounded whatever arrives.

pub const MIB: usize = 1 << 20;

/// The default for `--max-event-size`: well above what Kafka or Debezium send unless told to.
pub const EVENT_BYTES: usize = 64 * MIB;

/// The default for `--max-request-size`, counted after decompression.
pub const REQUEST_BYTES: usize = 256 * MIB;

/// The most that either size flag takes, as Arrow addresses a column's bytes with 32 bits.
pub const SIZE_FLAG_BYTES: usize = 1024 * MIB;

/// Keeps recursion over nested values far from the end of the stack.
pub const NESTING: usize = 128;

/// SQLite holds no more, and every engine takes the same input.
pub const COLUMNS: usize = 2_000;

pub const TABLES: usize = 10_000;
