//! A playground process, and a plain HTTP client for it.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::thread;
use std::time::Duration;

use limiter_testkit::{PlaygroundProcess, RedisServer};
use rustix::process::{Signal, kill_process};
use serde_json::Value;
use tempfile::NamedTempFile;

pub(crate) const TOKEN: &str = "a-token-of-enough-length";
pub(crate) const FRAMEWORKS: [&str; 2] = ["axum", "actix"];
/// Ends a test that would otherwise hang.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) fn command(config: Option<&NamedTempFile>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_playground"));
    command.current_dir(std::env::temp_dir()).env("LIMITER_TOKEN", TOKEN);
    if let Some(config) = config {
        command.arg("--config").arg(config.path());
    }
    command
}

pub(crate) fn file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

pub(crate) struct Exit {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

pub(crate) fn run(command: &mut Command) -> Exit {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Exit { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

pub(crate) struct Playground {
    pub(crate) process: PlaygroundProcess,
}

impl Playground {
    pub(crate) fn start(framework: &str, config: Option<&NamedTempFile>) -> Self {
        Self::start_with(framework, config, &[])
    }

    pub(crate) fn start_with(
        framework: &str,
        config: Option<&NamedTempFile>,
        flags: &[&str],
    ) -> Self {
        let mut command = command(config);
        Self {
            process: PlaygroundProcess::start(
                command.args(["--workers", "2"]).args(flags),
                framework,
            ),
        }
    }

    /// Stops the process for `time`, as a stalled machine would.
    pub(crate) fn pause(&self, time: Duration) {
        let pid = self.process.pid();
        kill_process(pid, Signal::STOP).unwrap();
        thread::sleep(time);
        kill_process(pid, Signal::CONT).unwrap();
    }

    pub(crate) fn log(&self) -> String {
        self.process.log()
    }

    pub(crate) fn status(&self) -> Value {
        serde_json::from_str(&self.ask("GET /_status", &[]).body).unwrap()
    }

    /// Each series' value, by its name and labels.
    pub(crate) fn metrics(&self) -> BTreeMap<String, f64> {
        let page = self.ask("GET /_metrics", &[]).body;
        let samples = page
            .lines()
            .filter(|line| !line.starts_with('#'))
            .filter_map(|line| line.rsplit_once(' '));
        samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect()
    }

    pub(crate) fn connect(&self) -> Connection {
        let stream = TcpStream::connect(self.process.addr()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Connection(stream)
    }

    pub(crate) fn ask(&self, target: &str, headers: &[&str]) -> Response {
        self.connect().send(target, headers).response()
    }

    /// A call of the console's API, which is a GET if `body` is null.
    #[track_caller]
    pub(crate) fn console(&self, call: &str, body: Value) -> Value {
        let (method, body) =
            if body.is_null() { ("GET", String::new()) } else { ("POST", body.to_string()) };
        let headers =
            [format!("authorization: Bearer {TOKEN}"), format!("content-length: {}", body.len())];
        let sent = self
            .connect()
            .send(&format!("{method} /_limiter/api/{call}"), &[&headers[0], &headers[1]]);
        let response = sent.write(&body).response();
        assert_eq!(response.status, 200, "{}", response.body);
        serde_json::from_str(&response.body).unwrap()
    }

    /// Returns once the answer has begun, and leaves its body trickling.
    pub(crate) fn stream(&self, target: &str) -> Connection {
        let connection = self.connect().send(target, &["x-demo-stream: 10min"]);
        connection.0.peek(&mut [0]).unwrap();
        connection
    }
}

/// Carries one request, so that a test decides when each is sent and read.
pub(crate) struct Connection(pub(crate) TcpStream);

impl Connection {
    /// `target` is a method and a path.
    pub(crate) fn send(self, target: &str, headers: &[&str]) -> Self {
        let headers: String = headers.iter().flat_map(|line| [line, "\r\n"]).collect();
        self.write(&format!("{target} HTTP/1.1\r\nhost: a\r\nconnection: close\r\n{headers}\r\n"))
    }

    pub(crate) fn write(mut self, text: &str) -> Self {
        self.0.write_all(text.as_bytes()).unwrap();
        self
    }

    pub(crate) fn response(mut self) -> Response {
        let mut text = String::new();
        self.0.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").expect("a response");
        let status = head.split(' ').nth(1).unwrap().parse().unwrap();
        Response { status, head: head.to_owned(), body: body.to_owned() }
    }
}

#[derive(Debug)]
pub(crate) struct Response {
    pub(crate) status: u16,
    pub(crate) head: String,
    pub(crate) body: String,
}

impl Response {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

/// Runs `test` on each framework, in a thread of that name, which a failure then shows.
pub(crate) fn on_both(config: Option<&NamedTempFile>, test: impl Fn(&Playground) + Sync) {
    thread::scope(|scope| {
        for framework in FRAMEWORKS {
            let named = thread::Builder::new().name(framework.to_owned());
            named.spawn_scoped(scope, || test(&Playground::start(framework, config))).unwrap();
        }
    });
}

#[track_caller]
pub(crate) fn eventually(what: &str, holds: impl FnMut() -> bool) {
    limiter_testkit::eventually(what, PATIENCE, holds);
}

/// A burst of 100 that does not refill within a test. The long timeout keeps a loaded machine from
/// looking like an outage.
pub(crate) fn shared_limit(redis: &RedisServer) -> NamedTempFile {
    file(&format!(
        "store = {{ url = '{}', prefix = 'test', timeout = '30s' }}
         limits.fleet = {{ rate = '1/h', burst = 100 }}
         routes.'*'.limits = ['fleet']",
        redis.url()
    ))
}
