//! Tests of the real binary, all in one program so that it is linked once.

mod rules;
mod serve;
mod serve_access;
mod serve_config;
mod serve_journal;
mod serve_support;
mod support;
mod views;
mod views_random;
