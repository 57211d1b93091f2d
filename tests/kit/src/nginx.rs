//! nginx as a reverse proxy.

use std::net::SocketAddr;
use std::process::Command;

use crate::port::{ATTEMPTS, Port};
use crate::process::{CONFIG_FILE, Process, path_with_sbin};

/// A real nginx process, which `scripts/test` installs. Dropping it kills the process.
#[derive(Debug)]
pub struct Nginx {
    _process: Process,
    port: Port,
}

impl Nginx {
    /// Starts a proxy for `upstream`, with more `directives`, and waits until it listens.
    pub fn in_front_of(upstream: SocketAddr, directives: &str) -> Self {
        assert!(upstream.ip().is_loopback(), "nginx forwards to loopback only, not to {upstream}");
        let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let folders = folders.map(|kind| format!("{kind}_temp_path {kind};")).concat();
        let try_once = |_| {
            let port = Port::claim();
            let config = format!(
                "daemon off; master_process off; pid pid; error_log stderr notice; events {{}}
                 http {{ access_log off; client_max_body_size 0; {folders}
                   server {{ listen {}; location / {{ proxy_pass http://{upstream}; {directives} }} }} }}",
                port.addr()
            );
            let mut command = Command::new("nginx");
            command.env("PATH", path_with_sbin()).args([
                "-e",
                "stderr",
                "-p",
                ".",
                "-c",
                CONFIG_FILE,
            ]);
            // It logs its version once it has bound its ports.
            Some((Process::start(&mut command, &config, &["nginx/"]).ok()?, port))
        };
        let (process, port) = (0..ATTEMPTS).find_map(try_once).expect("nginx finds a free port");
        Self { _process: process, port }
    }

    /// Where it listens.
    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }
}
