//! Programs that use the gate as an application would.
//!
//! - `cargo run -p limiter-examples --bin playground` serves a configuration file, to try with curl.
//! - `cargo run -p limiter-examples --example axum`, or `actix`, runs a short program to copy.
