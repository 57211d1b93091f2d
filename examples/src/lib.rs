//! Programs that use the gate as an application would.
//!
//! - `cargo run -p limiter-examples --bin playground` serves a configuration file, to try with curl.
//! - `cargo run --release -p limiter-examples --bin avalanche` shows what the cache saves a database.
//! - `cargo run -p limiter-examples --example axum`, or `actix`, `api` or `llm`, runs a short program to copy.
//!
//! The code samples of the README and the manual are this crate's doctests.

macro_rules! pages {
    ($($name:ident $path:literal)+) => {$(
        #[cfg(doctest)]
        #[doc = include_str!($path)]
        mod $name {}
    )+};
}

pages! {
    readme "../../README.md"
    algorithms "../../docs/algorithms.md"
    configuration "../../docs/configuration.md"
    cache "../../docs/cache.md"
    console "../../docs/console.md"
    costs "../../docs/costs.md"
    handlers "../../docs/handlers.md"
    recipes "../../docs/recipes.md"
    operations "../../docs/operations.md"
    degrading "../../docs/degrading.md"
    overload "../../docs/overload.md"
    outgoing "../../docs/outgoing.md"
    redis "../../docs/redis.md"
    hosted "../../docs/hosted.md"
    filters "../../docs/filters.md"
    migrating "../../docs/migrating.md"
}
