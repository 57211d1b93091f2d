//! Real Redis deployments, a proxy that breaks the way to them, and small helpers for tests.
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

mod browser;
mod cluster;
mod gauges;
mod logs;
mod measure;
mod nginx;
mod nutcracker;
mod playground;
mod port;
mod process;
mod proxy;
mod resp;
mod sentinel;
mod server;
mod stand_in;
mod tls;
mod wait;

use proptest::test_runner::{Config, RngSeed};

pub use browser::ChromeDriver;
pub use cluster::{Cluster, SlotMove};
pub use gauges::Gauges;
pub use logs::Logs;
pub use measure::{Misses, Occupancy, Occupant, p99};
pub use nginx::Nginx;
pub use nutcracker::Nutcracker;
pub use playground::PlaygroundProcess;
pub use process::{KillOnDrop, allow_open_files, rerun_this_test};
pub use proxy::{Fault, FaultProxy};
pub use redis;
pub use sentinel::Sentinel;
pub use server::RedisServer;
pub use stand_in::{Command, StandIn};
pub use tls::Certificates;
pub use wait::{avoid_period_end, eventually, eventually_async};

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
