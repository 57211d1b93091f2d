//! Reads access logs as people have them, and puts their requests in the order of time.

mod batch;
mod common;
mod json;
mod merge;
mod source;
mod time;

pub(crate) use self::merge::read;
