//! The sharding proxy nutcracker, also known as twemproxy.

use std::os::unix::net::UnixStream;
use std::process::Command;

use tempfile::TempDir;

use crate::RedisServer;
use crate::port::{ATTEMPTS, Port};
use crate::process::{CONFIG_FILE, Process, path_with_sbin};
use crate::wait::{PATIENCE, eventually};

/// It does not log that it listens, and only a socket in a new directory is surely its own.
const SOCKET: &str = "socket";

/// A real nutcracker process, which `scripts/test` installs. Dropping it kills the process.
#[derive(Debug)]
pub struct Nutcracker {
    _process: Process,
    _stats: Port,
    dir: TempDir,
}

impl Nutcracker {
    /// Starts a proxy for `server` alone and waits until it listens.
    pub fn in_front_of(server: &RedisServer) -> Self {
        let dir = TempDir::with_prefix("limiter-proxy-").expect("a temporary directory");
        let socket = dir.path().join(SOCKET);
        let pool = format!("listen: {}\n  redis: true\n  hash_tag: '{{}}'", socket.display());
        let config = format!("pool:\n  {pool}\n  servers:\n    - {}:1\n", server.addr());
        let try_once = |_| {
            let stats = Port::claim();
            let mut command = Command::new("nutcracker");
            command.env("PATH", path_with_sbin()).args([
                "--conf-file",
                CONFIG_FILE,
                "--output",
                "log",
            ]);
            command.arg(format!("--stats-addr={}", stats.addr().ip()));
            command.arg(format!("--stats-port={}", stats.addr().port()));
            let process = Process::start(&mut command, &config, &["started on pid"]).ok()?;
            Some((process, stats))
        };
        let (process, stats) =
            (0..ATTEMPTS).find_map(try_once).expect("nutcracker finds a free port");
        eventually("nutcracker listens", PATIENCE, || UnixStream::connect(&socket).is_ok());
        Self { _process: process, _stats: stats, dir }
    }

    /// `unix:///PATH`.
    pub fn url(&self) -> String {
        format!("unix://{}", self.dir.path().join(SOCKET).display())
    }
}
