//! Real Redis servers, a proxy that breaks the way to them, and small helpers for tests.
//!
//! Everything here runs on plain threads and processes, so it works under any runtime or none, and
//! a paused tokio clock does not affect it. A set-up that fails panics.
//!
//! ```
//! use limiter_testkit::{Fault, FaultProxy, RedisServer, redis};
//!
//! let server = RedisServer::start();
//! let proxy = FaultProxy::start(server.addr());
//! let client = redis::Client::open(proxy.url()).unwrap();
//! assert!(client.get_connection().is_ok());
//!
//! proxy.set(Fault::Refuse);
//! assert!(client.get_connection().is_err());
//! ```

mod logs;
mod port;
mod proxy;
mod resp;
mod server;
mod wait;

use proptest::test_runner::{Config, RngSeed};

pub use logs::Logs;
pub use proxy::{Fault, FaultProxy};
pub use redis;
pub use server::RedisServer;
pub use wait::{eventually, eventually_async};

/// Settings under which a property test tries the same `cases` inputs on every run and writes no
/// file.
pub fn proptest_config(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x5eed),
        failure_persistence: None,
        ..Config::default()
    }
}
