//! Starts and stops a server process.

use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::setup::Setup;

/// A server that is listening. Dropping it ends the process.
pub(super) struct Server {
    pub(super) addresses: Vec<SocketAddr>,
    child: Child,
}

impl Server {
    pub(super) fn start(program: &Path, setup: Setup) -> io::Result<Self> {
        let mut child = Command::new(program)
            .arg(serde_json::to_string(&setup)?)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = child.stdout.take().expect("the output is piped");
        let mut server = Self { addresses: Vec::new(), child };
        let line = BufReader::new(output).lines().next();
        let line = line.ok_or_else(|| io::Error::other("The server did not start."))??;
        server.addresses = serde_json::from_str(&line)?;
        Ok(server)
    }

    /// Fails if the process has ended, since its silence would pass for overload.
    pub(super) fn stop(mut self) -> io::Result<()> {
        match self.child.try_wait()? {
            Some(status) => Err(io::Error::other(format!("The server ended early: {status}."))),
            None => Ok(()),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Lets this process, and the servers that inherit its limits, open as many sockets as they may.
pub(super) fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // A limit that stays too low shows in the results, as requests that were not sent.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
