//! A child process with a directory, a configuration file and a log of its own.

use std::fs::{self, File};
use std::io;
use std::process::{Child, Command, Stdio};

use rustix::process::Pid;
use tempfile::TempDir;

use crate::wait::{PATIENCE, eventually};

/// In the working directory of the process.
pub(crate) const CONFIG_FILE: &str = "server.conf";

/// Dropping it kills the process.
#[derive(Debug)]
pub(crate) struct Process {
    child: Child,
    dir: TempDir,
}

pub(crate) struct PortInUse;

impl Process {
    /// Waits until the process has logged one of `ready_lines`.
    pub(crate) fn start(
        command: &mut Command,
        config: &str,
        ready_lines: &[&str],
    ) -> Result<Self, PortInUse> {
        let mut process = Self::spawn(command, config)
            .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let mut exited = false;
        eventually("the server logs that it is ready", PATIENCE, || {
            exited = process.child.try_wait().expect("the server is our child").is_some();
            let log = process.log();
            exited || ready_lines.iter().any(|line| log.contains(line))
        });
        if !exited {
            return Ok(process);
        }
        let log = process.log();
        assert!(
            ["in use", "not available"].iter().any(|sign| log.contains(sign)),
            "{command:?} exited at once:\n{log}"
        );
        Err(PortInUse)
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    fn spawn(command: &mut Command, config: &str) -> io::Result<Self> {
        let dir = TempDir::with_prefix("limiter-redis-")?;
        let log = File::create(dir.path().join("log"))?;
        fs::write(dir.path().join(CONFIG_FILE), config)?;
        command.current_dir(&dir).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        Ok(Self { child: command.spawn()?, dir })
    }

    fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).expect("the server's log is readable")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // An error means that it has already ended.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
