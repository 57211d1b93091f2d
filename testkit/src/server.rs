//! A Redis or Valkey process that belongs to one test.

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, io};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::TempDir;

use crate::eventually;
use crate::port::{ATTEMPTS, Port};

/// Generous, because the machine may be loaded; only a broken test waits this long.
const PATIENCE: Duration = Duration::from_secs(30);

/// What a server and a sentinel log once they listen. Unlike a reply from the port, this proves
/// that the listener is our process, and it needs no password.
const READY_LINES: [&str; 2] = ["Ready to accept connections", "Sentinel ID is"];

/// A real server on a loopback port of its own, without persistence. Dropping it kills the process.
///
/// The binary is the one named by `LIMITER_TEST_SERVER`, else `redis-server` or `valkey-server`
/// from `PATH`.
#[derive(Debug)]
pub struct RedisServer {
    process: Mutex<Option<Process>>,
    port: Port,
    args: Vec<String>,
}

impl RedisServer {
    /// Starts a server and waits until it listens.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts a server with more command-line arguments, such as `["--maxmemory", "1mb"]`.
    pub fn start_with(args: &[&str]) -> Self {
        let args: Vec<_> = args.iter().map(|&arg| arg.to_owned()).collect();
        for _ in 0..ATTEMPTS {
            let port = Port::claim();
            if let Ok(process) = Process::start(port.addr(), &args) {
                return Self { process: Mutex::new(Some(process)), port, args };
            }
        }
        panic!("the server found {ATTEMPTS} ports in use");
    }

    /// Where it listens.
    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    /// `redis://127.0.0.1:PORT`, without credentials.
    pub fn url(&self) -> String {
        self.port.redis_url()
    }

    /// A new blocking connection, not authenticated.
    pub fn connection(&self) -> redis::Connection {
        let client = redis::Client::open(self.url()).expect("a valid URL");
        let connection =
            client.get_connection_with_timeout(PATIENCE).expect("the server accepts a connection");
        connection.set_read_timeout(Some(PATIENCE)).expect("an open socket");
        connection
    }

    /// Ends the process as a crash would. The port stays reserved for [`restart`](Self::restart).
    pub fn kill(&self) {
        *self.process.lock() = None;
    }

    /// Kills the server if it runs, and starts an empty one on the same port.
    pub fn restart(&self) {
        self.kill();
        eventually("the server's port is free again", PATIENCE, || {
            let mut process = self.process.lock();
            *process = Process::start(self.addr(), &self.args).ok();
            process.is_some()
        });
    }

    /// Suspends the process. The kernel still accepts connections and buffers commands, which run
    /// after [`thaw`](Self::thaw).
    pub fn freeze(&self) {
        let pid = self.signal(Signal::STOP);
        // A signal arrives some time after it is sent, and no command may be answered once this
        // returns.
        let stopped = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), stopped))
            .expect("the server is our child");
    }

    /// Resumes a frozen server.
    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    /// The user and system CPU time that the server has used since it started.
    pub fn cpu_time(&self) -> Duration {
        let info: redis::InfoDict =
            redis::cmd("INFO").arg("cpu").query(&mut self.connection()).expect("INFO works");
        let time = |field| Duration::from_secs_f64(info.get(field).expect("INFO reports CPU time"));
        time("used_cpu_user") + time("used_cpu_sys")
    }

    fn signal(&self, signal: Signal) -> Pid {
        let process = self.process.lock();
        let pid = Pid::from_child(&process.as_ref().expect("the server was killed").child);
        kill_process(pid, signal).expect("the server is our child");
        pid
    }
}

#[derive(Debug)]
struct Process {
    child: Child,
    dir: TempDir,
}

struct PortInUse;

impl Process {
    fn start(addr: SocketAddr, args: &[String]) -> Result<Self, PortInUse> {
        let binary = binary();
        let mut process = Self::spawn(&binary, addr, args)
            .unwrap_or_else(|error| panic!("cannot run {binary:?}: {error}"));
        let mut exited = false;
        eventually("the server logs that it is ready", PATIENCE, || {
            exited = process.child.try_wait().expect("the server is our child").is_some();
            let log = process.log();
            exited || READY_LINES.iter().any(|line| log.contains(line))
        });
        if !exited {
            return Ok(process);
        }
        let log = process.log();
        assert!(log.contains("in use"), "{binary:?} exited at once:\n{log}");
        Err(PortInUse)
    }

    fn spawn(binary: &OsString, addr: SocketAddr, args: &[String]) -> io::Result<Self> {
        let dir = TempDir::with_prefix("limiter-redis-")?;
        let log = File::create(dir.path().join("log"))?;
        // A file rather than arguments, because a sentinel needs one that it can write to.
        let config = dir.path().join("server.conf");
        fs::write(
            &config,
            format!("bind {}\nport {}\nsave \"\"\nappendonly no\n", addr.ip(), addr.port()),
        )?;
        let child = Command::new(binary)
            .arg(config)
            .args(args)
            .current_dir(&dir)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()?;
        Ok(Self { child, dir })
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

fn binary() -> OsString {
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = |name: &&str| env::split_paths(&path).any(|dir| dir.join(name).is_file());
    env::var_os("LIMITER_TEST_SERVER")
        .filter(|binary| !binary.is_empty())
        .or_else(|| ["redis-server", "valkey-server"].into_iter().find(on_path).map(OsString::from))
        .expect("no redis-server or valkey-server on PATH: run scripts/test, or set LIMITER_TEST_SERVER to the binary")
}
