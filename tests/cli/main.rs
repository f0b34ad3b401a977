//! Tests of the real binary, all in one program so that it is linked once.

mod avro;
mod bad_input;
mod captured;
mod damaged;
mod forms;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "kafka")]
mod kafka_serve;
#[cfg(feature = "kafka")]
mod kafka_support;
mod model;
mod query;
mod rules;
mod running;
mod serve;
mod serve_access;
mod serve_config;
mod serve_journal;
mod serve_support;
mod stored;
mod support;
mod types;
mod views;
mod views_random;
