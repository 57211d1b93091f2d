//! A Redis or Valkey process that belongs to one test.

use std::env;
use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::time::Duration;

use parking_lot::Mutex;
use redis::{FromRedisValue, InfoDict};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use crate::Certificates;
use crate::port::{ATTEMPTS, Port};
use crate::process::{CONFIG_FILE, PortInUse, Process};
use crate::wait::{PATIENCE, eventually};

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
    tls_port: Option<Port>,
    args: Vec<String>,
}

impl RedisServer {
    /// Starts a server and waits until it listens.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts a server with more command-line arguments, such as `["--maxmemory", "1mb"]`.
    pub fn start_with(args: &[&str]) -> Self {
        Self::start_on(Ipv4Addr::LOCALHOST, None, args)
    }

    /// Starts a server with a TLS port beside its plain one. It asks for no client certificate.
    pub fn with_tls(certificates: &Certificates) -> Self {
        Self::start_on(Ipv4Addr::LOCALHOST, Some(certificates), &[])
    }

    /// Starts a sentinel that watches nothing yet.
    pub fn sentinel(tls: Option<&Certificates>) -> Self {
        Self::start_on(Ipv4Addr::LOCALHOST, tls, &["--sentinel"])
    }

    pub(crate) fn start_on(ip: Ipv4Addr, tls: Option<&Certificates>, args: &[&str]) -> Self {
        for _ in 0..ATTEMPTS {
            let (port, tls_port) = (Port::claim().on(ip), tls.map(|_| Port::claim().on(ip)));
            let mut args = Vec::from_iter(args.iter().map(|&arg| arg.to_owned()));
            if let Some((certificates, port)) = tls.zip(tls_port.as_ref()) {
                args.extend(["--tls-port".into(), port.addr().port().to_string()]);
                args.extend(certificates.server_args());
            }
            if let Ok(process) = launch(port.addr(), &args) {
                return Self { process: Mutex::new(Some(process)), port, tls_port, args };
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

    /// Where its peers reach it, which is its TLS port if it has one.
    pub fn peer_addr(&self) -> SocketAddr {
        self.tls_port.as_ref().unwrap_or(&self.port).addr()
    }

    /// `rediss://HOST:PORT`, where `host` stands for 127.0.0.1.
    pub fn tls_url(&self, host: &str) -> String {
        format!(
            "rediss://{host}:{}",
            self.tls_port.as_ref().expect("a server with TLS").addr().port()
        )
    }

    /// A new blocking connection, not authenticated.
    pub fn connection(&self) -> redis::Connection {
        let client = redis::Client::open(self.url()).expect("a valid URL");
        let connect = || client.get_connection_with_timeout(PATIENCE);
        // A sentinel that promotes a server closes its connections, even one in its handshake.
        let connection = connect().or_else(|_| connect()).expect("the server accepts a connection");
        connection.set_read_timeout(Some(PATIENCE)).expect("an open socket");
        connection
    }

    /// Runs a command, whose words are separated by spaces, on a new connection.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, command: &str) -> T {
        let words: Vec<_> = command.split_whitespace().collect();
        match redis::Cmd::new().arg(words).query(&mut self.connection()) {
            Ok(reply) => reply,
            Err(error) => panic!("{command} failed on {}: {error}", self.addr()),
        }
    }

    /// Like [`query`](Self::query), for a command whose reply is of no interest.
    #[track_caller]
    pub fn run(&self, command: &str) {
        self.query(command)
    }

    /// Creates or replaces an ACL user, who may do only what `rules` allow.
    pub fn set_user(&self, name: &str, password: &str, rules: &str) {
        self.run(&format!("ACL SETUSER {name} reset on >{password} {rules}"));
    }

    /// Whether it is a master now.
    pub fn is_master(&self) -> bool {
        self.replication::<String>("role").as_deref() == Some("master")
    }

    /// Waits until this replica has everything that `master` has written so far.
    pub fn catch_up_with(&self, master: &Self) {
        let written = master.replication::<i64>("master_repl_offset");
        eventually("the replica catches up", PATIENCE, || {
            self.replication::<String>("master_link_status").as_deref() == Some("up")
                && self.replication("slave_repl_offset") >= written
        });
    }

    fn replication<T: FromRedisValue>(&self, field: &str) -> Option<T> {
        let mut info: Option<InfoDict> = None;
        // A sentinel that changes a server's role also closes its clients' connections.
        eventually("INFO is answered", PATIENCE, || {
            info = redis::cmd("INFO").arg("replication").query(&mut self.connection()).ok();
            info.is_some()
        });
        info?.get(field)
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
            *process = launch(self.addr(), &self.args).ok();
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

    /// How often it has run `command`, which is named as in `INFO commandstats`. Calls from scripts count too.
    pub fn calls_of(&self, command: &str) -> usize {
        let stats: String = self.query("INFO commandstats");
        let start = format!("cmdstat_{command}:calls=");
        let calls = stats.lines().find_map(|line| line.strip_prefix(&start)?.split(',').next());
        calls.map_or(0, |calls| calls.parse().expect("a count"))
    }

    /// Records every command from now on in the slow log, and forgets those recorded before.
    pub fn record_commands(&self) {
        self.run("CONFIG SET slowlog-max-len 100000");
        self.run("CONFIG SET slowlog-log-slower-than 0");
        self.run("SLOWLOG RESET");
    }

    /// The recorded calls of scripts that have `text` in a word, the latest first. Redis keeps 32 words of each,
    /// and 128 bytes of a word.
    pub fn recorded_scripts(&self, text: &str) -> Vec<crate::Command> {
        let entries: Vec<Vec<redis::Value>> = self.query("SLOWLOG GET 100000");
        let commands = entries.iter().map(|entry| {
            crate::Command(redis::from_redis_value_ref(&entry[3]).expect("a list of words"))
        });
        commands.filter(|own| (own.is("EVAL") || own.is("EVALSHA")) && own.mentions(text)).collect()
    }

    /// The user and system CPU time that the server has used since it started.
    pub fn cpu_time(&self) -> Duration {
        let info: InfoDict = self.query("INFO cpu");
        let time = |field| Duration::from_secs_f64(info.get(field).expect("INFO reports CPU time"));
        time("used_cpu_user") + time("used_cpu_sys")
    }

    fn signal(&self, signal: Signal) -> Pid {
        let process = self.process.lock();
        let pid = process.as_ref().expect("the server was killed").pid();
        kill_process(pid, signal).expect("the server is our child");
        pid
    }
}

fn launch(addr: SocketAddr, args: &[String]) -> Result<Process, PortInUse> {
    // A file rather than arguments, because a sentinel needs one that it can write to.
    let config = format!("bind {}\nport {}\nsave \"\"\nappendonly no\n", addr.ip(), addr.port());
    Process::start(Command::new(binary()).arg(CONFIG_FILE).args(args), &config, &READY_LINES)
}

fn binary() -> OsString {
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = |name: &&str| env::split_paths(&path).any(|dir| dir.join(name).is_file());
    env::var_os("LIMITER_TEST_SERVER")
        .filter(|binary| !binary.is_empty())
        .or_else(|| ["redis-server", "valkey-server"].into_iter().find(on_path).map(OsString::from))
        .expect("no redis-server or valkey-server on PATH: run scripts/test, or set LIMITER_TEST_SERVER to the binary")
}
