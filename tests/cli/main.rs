//! Tests of the real binary, all in one program so that it is linked once.

mod rules;
mod support;
