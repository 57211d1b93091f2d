//! Child processes, and this process's limit on open files.

use std::ffi::OsString;
use std::fs::{self, File};
use std::process::{Child, Command, Stdio};
use std::{env, io, thread};

use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};
use tempfile::TempDir;

use crate::wait::{PATIENCE, eventually};

/// In the working directory of the process.
pub(crate) const CONFIG_FILE: &str = "server.conf";

/// A child process that ends with its owner, and gets no chance to clean up.
#[derive(Debug)]
pub struct KillOnDrop(pub Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        // An error means that it has already ended.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A server with a directory, a configuration file and a log of its own. Dropping it kills the process.
#[derive(Debug)]
pub(crate) struct Process {
    child: KillOnDrop,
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
            exited = process.child.0.try_wait().expect("the server is our child").is_some();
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
        Pid::from_child(&self.child.0)
    }

    fn spawn(command: &mut Command, config: &str) -> io::Result<Self> {
        let dir = TempDir::with_prefix("limiter-redis-")?;
        let log = File::create(dir.path().join("log"))?;
        fs::write(dir.path().join(CONFIG_FILE), config)?;
        command.current_dir(&dir).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        Ok(Self { child: KillOnDrop(command.spawn()?), dir })
    }

    fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).expect("the server's log is readable")
    }
}

/// `PATH` and `/usr/sbin`, where Debian puts servers and which only root has on the `PATH`.
pub(crate) fn path_with_sbin() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/sbin");
    path
}

/// A command that runs the calling test alone in a child process. The test harness names a test's thread after it.
pub fn rerun_this_test() -> Command {
    let mut command = Command::new(env::current_exe().expect("the test's program"));
    command.args(["--exact", thread::current().name().expect("a test's thread")]);
    command
}

/// Raises the limit on open files, often 1,024, to `count` or as far as the system allows. Children inherit it.
pub fn allow_open_files(count: u64) {
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < count) {
        let current = Some(limit.maximum.map_or(count, |maximum| maximum.min(count)));
        setrlimit(Resource::Nofile, Rlimit { current, ..limit })
            .expect("a limit within the maximum");
    }
}
