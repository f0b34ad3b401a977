//! JSON, read in place. Values are found and checked first, and converted only if somebody needs them.

mod scan;
mod tree;

pub use scan::{Expected, Scan, Sort, Token, scalar, skip_space, value};
pub use tree::{ascii, integer, is_document, parse, parse_extended, text, token_value};
