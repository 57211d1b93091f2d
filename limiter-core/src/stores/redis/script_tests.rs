//! The script against the Rust arithmetic.
