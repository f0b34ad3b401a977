//! Where events come from. Each source does the I/O, and yields [`crate::change::Changes`] in order.

mod files;
mod input;
#[cfg(feature = "kafka")]
pub mod kafka;
mod registry;

pub use files::{FileOptions, decode_files};
pub use input::{enlarge_pipe, open_file};
pub use registry::{HttpRegistry, RegistryOptions};
