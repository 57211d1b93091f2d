//! The playground, run as a process.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Command, Stdio};

use rustix::process::Pid;
use tempfile::NamedTempFile;

use crate::KillOnDrop;

/// A playground of this version or a released one, on a free loopback port. Dropping it kills the process.
#[derive(Debug)]
pub struct PlaygroundProcess {
    address: SocketAddr,
    child: KillOnDrop,
    log: NamedTempFile,
}

impl PlaygroundProcess {
    /// Runs `command` on `framework`, and waits until it listens.
    pub fn start(command: &mut Command, framework: &str) -> Self {
        let log = NamedTempFile::new().expect("a temporary file");
        command.args(["--framework", framework, "--listen", "127.0.0.1:0"]);
        command.stdout(Stdio::piped()).stderr(log.reopen().expect("the log is writable"));
        let mut child = KillOnDrop(command.spawn().expect("the playground runs"));
        let mut line = String::new();
        BufReader::new(child.0.stdout.take().expect("piped")).read_line(&mut line).expect("text");
        let Some(address) = line.trim().strip_prefix("listening on http://") else {
            panic!("the playground did not start: {}", read(&log));
        };
        Self { address: address.parse().expect("an address"), child, log }
    }

    /// Where it listens.
    pub fn addr(&self) -> SocketAddr {
        self.address
    }

    /// The id of the process, for signals.
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child.0)
    }

    /// What it has logged so far.
    pub fn log(&self) -> String {
        read(&self.log)
    }
}

fn read(log: &NamedTempFile) -> String {
    std::fs::read_to_string(log).expect("the log is readable")
}
