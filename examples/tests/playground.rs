//! The playground, run as a process.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use limiter_testkit::RedisServer;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::Value;
use tempfile::NamedTempFile;

const FRAMEWORKS: [&str; 2] = ["axum", "actix"];
/// Ends a test that would otherwise hang.
const PATIENCE: Duration = Duration::from_secs(60);

fn command(config: Option<&NamedTempFile>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_playground"));
    command.current_dir(std::env::temp_dir());
    if let Some(config) = config {
        command.arg("--config").arg(config.path());
    }
    command
}

fn file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

struct Exit {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

fn run(command: &mut Command) -> Exit {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Exit { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

struct Playground {
    address: SocketAddr,
    _process: KillOnDrop,
    log: NamedTempFile,
}

impl Playground {
    fn start(framework: &str, config: Option<&NamedTempFile>) -> Self {
        Self::start_with(framework, config, &[])
    }

    fn start_with(framework: &str, config: Option<&NamedTempFile>, flags: &[&str]) -> Self {
        let args = ["--framework", framework, "--listen", "127.0.0.1:0", "--workers", "2"];
        let log = NamedTempFile::new().unwrap();
        let child = command(config)
            .args(args)
            .args(flags)
            .stdout(Stdio::piped())
            .stderr(log.reopen().unwrap())
            .spawn();
        let mut process = KillOnDrop(child.unwrap());
        let mut line = String::new();
        BufReader::new(process.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let Some(address) = line.trim().strip_prefix("listening on http://") else {
            panic!("it did not start: {}", std::fs::read_to_string(&log).unwrap());
        };
        Self { address: address.parse().unwrap(), _process: process, log }
    }

    fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    fn status(&self) -> Value {
        serde_json::from_str(&self.ask("GET /_status", &[]).body).unwrap()
    }

    /// Each series' value, by its name and labels.
    fn metrics(&self) -> BTreeMap<String, f64> {
        let page = self.ask("GET /_metrics", &[]).body;
        let samples = page
            .lines()
            .filter(|line| !line.starts_with('#'))
            .filter_map(|line| line.rsplit_once(' '));
        samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect()
    }

    fn connect(&self) -> Connection {
        let stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Connection(stream)
    }

    fn ask(&self, target: &str, headers: &[&str]) -> Response {
        self.connect().send(target, headers).response()
    }

    /// Returns once the answer has begun, and leaves its body trickling.
    fn stream(&self, target: &str) -> Connection {
        let connection = self.connect().send(target, &["x-demo-stream: 10min"]);
        connection.0.peek(&mut [0]).unwrap();
        connection
    }
}

/// Carries one request, so that a test decides when each is sent and read.
struct Connection(TcpStream);

impl Connection {
    /// `target` is a method and a path.
    fn send(self, target: &str, headers: &[&str]) -> Self {
        let headers: String = headers.iter().flat_map(|line| [line, "\r\n"]).collect();
        self.write(&format!("{target} HTTP/1.1\r\nhost: a\r\nconnection: close\r\n{headers}\r\n"))
    }

    fn write(mut self, text: &str) -> Self {
        self.0.write_all(text.as_bytes()).unwrap();
        self
    }

    fn response(mut self) -> Response {
        let mut text = String::new();
        self.0.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").expect("a response");
        let status = head.split(' ').nth(1).unwrap().parse().unwrap();
        Response { status, head: head.to_owned(), body: body.to_owned() }
    }
}

#[derive(Debug)]
struct Response {
    status: u16,
    head: String,
    body: String,
}

impl Response {
    fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

/// Runs `test` on each framework, in a thread of that name, which a failure then shows.
fn on_both(config: Option<&NamedTempFile>, test: impl Fn(&Playground) + Sync) {
    thread::scope(|scope| {
        for framework in FRAMEWORKS {
            let named = thread::Builder::new().name(framework.to_owned());
            named.spawn_scoped(scope, || test(&Playground::start(framework, config))).unwrap();
        }
    });
}

#[test]
fn check_lists_the_default_files_routes_from_any_directory() {
    let exit = run(command(None).arg("--check"));
    assert_eq!((exit.code, exit.stderr.as_str()), (Some(0), ""));
    for expected in ["POST /login", "per_ip", "GET /products/{id}", "db", "/healthz", "exempt"] {
        assert!(exit.stdout.contains(expected), "no {expected} in {}", exit.stdout);
    }
}

#[test]
fn check_needs_no_redis() {
    let redis = RedisServer::start();
    redis.kill();
    let exit = run(command(Some(&shared_limit(&redis))).arg("--check"));
    assert_eq!(exit.code, Some(0), "{}", exit.stderr);
    assert!(exit.stdout.contains("fleet"), "{}", exit.stdout);
}

#[test]
fn check_exits_with_1_and_names_the_place_and_the_fix() {
    let config = file("[limits.api]\nrate = \"5/s\"\nbrust = 9\n");
    let exit = run(command(Some(&config)).arg("--check"));
    assert_eq!((exit.code, exit.stdout.as_str()), (Some(1), ""));
    let message = exit.stderr.replace(config.path().to_str().unwrap(), "FILE");
    for expected in ["FILE", "3", "brust", "burst"] {
        assert!(message.contains(expected), "no {expected} in {message}");
    }
}

#[test]
fn check_exits_with_1_for_a_missing_file() {
    let directory = tempfile::tempdir().unwrap();
    let exit = run(command(None).args(["--check", "--config"]).arg(directory.path().join("gone")));
    assert_eq!(exit.code, Some(1));
    assert!(exit.stderr.contains("gone") && exit.stderr.contains("cannot read"), "{}", exit.stderr);
}

#[test]
fn a_port_in_use_is_an_error_with_the_fix() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let exit = run(command(None).args(["--listen", &taken.local_addr().unwrap().to_string()]));
    assert_eq!(exit.code, Some(1));
    assert!(exit.stderr.contains("--listen"), "{}", exit.stderr);
}

#[test]
fn the_default_file_refuses_paces_times_out_and_falls_back() {
    on_both(None, |playground| {
        let logins =
            [(); 6].map(|()| playground.ask("POST /login", &["x-demo-status: 401"]).status);
        assert_eq!(logins, [401, 401, 401, 401, 401, 429]);

        let start = Instant::now();
        let exports = [(); 3].map(|()| playground.connect().send("GET /export", &[]));
        assert_eq!(exports.map(|export| export.response().status), [200; 3]);
        assert!(start.elapsed() >= Duration::from_millis(900), "two a second were not paced");

        assert_eq!(playground.ask("GET /orders", &["x-demo-sleep: 1min"]).status, 504);

        let fallback = playground.ask("GET /recommendations/7", &["x-demo-status: 500"]);
        assert_eq!((fallback.status, fallback.body.as_str()), (200, r#"{"items":[]}"#));
        assert!(fallback.header("x-degraded").is_some(), "{fallback:?}");
    });
}

#[test]
fn the_default_file_serves_stale_copies_and_sheds_without_a_slot() {
    on_both(None, |playground| {
        let fresh = playground.ask("GET /catalog", &[]);
        let stale = playground.ask("GET /catalog", &["x-demo-status: 500"]);
        assert_eq!((stale.status, &stale.body), (200, &fresh.body));
        assert!(stale.header("x-degraded").is_some(), "{stale:?}");

        let _streams = [(); 4].map(|()| playground.stream("GET /thumbnails/1"));
        assert_eq!(playground.ask("GET /thumbnails/1", &[]).status, 503);
    });
}

#[test]
fn sleeping_handlers_take_turns_on_the_pool() {
    for framework in FRAMEWORKS {
        let playground = Playground::start_with(framework, None, &["--pool", "2"]);
        let start = Instant::now();
        let sent = [(); 6].map(|()| playground.connect().send("GET /", &["x-demo-sleep: 100ms"]));
        assert_eq!(sent.map(|connection| connection.response().status), [200; 6]);
        assert!(start.elapsed() >= Duration::from_millis(300), "{framework} ran more than two");
    }
}

#[test]
fn a_pool_of_none_is_refused() {
    let exit = run(command(None).args(["--check", "--pool", "0"]));
    assert_eq!(exit.code, Some(2));
    assert!(exit.stderr.contains("--pool"), "{}", exit.stderr);
}

#[test]
fn the_handler_counts_its_runs_and_the_gate_sees_the_user() {
    let config = file("limits.a = { rate = '1/day', key = 'user' }\nroutes.'*'.limits = ['a']");
    on_both(Some(&config), |playground| {
        let ann = playground.ask("GET /a", &["x-demo-user: ann"]);
        assert_eq!(ann.body, "path=/a user=ann served=1\n");
        assert_eq!(playground.ask("GET /a", &["x-demo-user: ann"]).status, 429);

        let bob = playground.ask("DELETE /b/c", &["x-demo-user: bob", "x-demo-status: 418"]);
        assert_eq!((bob.status, bob.header("x-served")), (418, Some("2")));
    });
}

#[test]
fn the_handler_sleeps_and_trickles_for_as_long_as_asked() {
    on_both(None, |playground| {
        let start = Instant::now();
        let response = playground.ask("GET /", &["x-demo-sleep: 100ms", "x-demo-stream: 250ms"]);
        assert!(start.elapsed() >= Duration::from_millis(350));
        assert_eq!(response.header("transfer-encoding"), Some("chunked"));
        assert!(response.body.contains("served=1") && response.body.ends_with("0\r\n\r\n"));
    });
}

#[test]
fn computing_handlers_take_turns_on_the_two_workers() {
    on_both(None, |playground| {
        let start = Instant::now();
        let sent = [(); 6].map(|()| playground.connect().send("GET /", &["x-demo-cpu: 100ms"]));
        assert_eq!(sent.map(|connection| connection.response().status), [200; 6]);
        assert!(start.elapsed() >= Duration::from_millis(300), "more than two ran at once");
    });
}

#[test]
fn the_handler_reads_the_whole_upload() {
    // More than the sockets can buffer, so writing it fails unless the handler reads.
    let upload = "x".repeat(32 << 20);
    on_both(None, |playground| {
        let length = format!("content-length: {}", upload.len());
        let response = playground.connect().send("PUT /", &[&length]).write(&upload).response();
        assert_eq!(response.status, 200);
    });
}

#[test]
fn a_bad_demo_header_gets_a_400_that_names_it() {
    on_both(None, |playground| {
        for (name, value) in [
            ("x-demo-sleep", "soon"),
            ("x-demo-sleep", "11min"),
            ("x-demo-sleep", "99999999999999999999999 years"),
            ("x-demo-cpu", "hard"),
            ("x-demo-cpu", "-2ms"),
            ("x-demo-cpu", "11s"),
            ("x-demo-stream", "-1s"),
            ("x-demo-stream", "1 day"),
            ("x-demo-status", "101"),
            ("x-demo-status", "600"),
            ("x-demo-status", "é"),
            ("x-demo-user", ""),
            ("x-demo-plan", ""),
            ("x-demo-used", "-1"),
        ] {
            let response = playground.ask("GET /", &[&format!("{name}: {value}")]);
            assert_eq!(response.status, 400, "{name}: {value}");
            assert!(response.body.starts_with(name), "{response:?}");
        }
    });
}

#[test]
fn the_default_file_does_not_count_successful_logins() {
    on_both(None, |playground| {
        assert_eq!([(); 12].map(|()| playground.ask("POST /login", &[]).status), [200; 12]);
    });
}

#[test]
fn the_quota_follows_the_plan() {
    let config = file(
        "routes.'*'.limits = ['a']
         [limits.a]
         rate = '1/day'
         key = 'user'
         plans = { pro = { rate = '3/day' }, internal = 'unlimited' }",
    );
    on_both(Some(&config), |playground| {
        for (plan, expected) in [("unknown", 1), ("pro", 3), ("internal", 6)] {
            let (user, plan) = (format!("x-demo-user: on-{plan}"), format!("x-demo-plan: {plan}"));
            let passed = (0..6).filter(|_| playground.ask("GET /", &[&user, &plan]).status == 200);
            assert_eq!(passed.count(), expected, "{plan}");
        }
    });
}

#[test]
fn a_metered_route_is_charged_what_was_used_once_the_body_ends() {
    let config = file(
        "limits.a = { rate = '1/day', burst = 1000, key = 'user', metered = true }
         routes.'*'.limits = [{ name = 'a', cost = 100 }]",
    );
    on_both(Some(&config), |playground| {
        let cases: [(&[&str], _); 5] = [
            (&[], "800"),
            (&["x-demo-used: 40"], "860"),
            (&["x-demo-used: 40", "x-demo-status: 204"], "860"),
            (&["x-demo-used: 40", "x-demo-stream: 150ms"], "860"),
            (&["x-demo-used: 700", "x-demo-stream: 150ms"], "200"),
        ];
        for (index, (headers, left)) in cases.into_iter().enumerate() {
            let user = format!("x-demo-user: {index}");
            let first = playground.ask("GET /", &[headers, &[user.as_str()]].concat());
            assert_eq!(first.header("x-ratelimit-remaining"), Some("900"), "{headers:?}");
            let next = playground.ask("GET /", &[&user]);
            assert_eq!(next.header("x-ratelimit-remaining"), Some(left), "{headers:?}");
        }
    });
}

fn eventually(what: &str, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn a_changed_file_applies_and_a_broken_one_is_reported() {
    let rules = |burst| format!("limits.a.rate = '{burst}/day'\nroutes.'*'.limits = ['a']");
    for framework in FRAMEWORKS {
        let config = file(&rules(1));
        let playground = Playground::start(framework, Some(&config));
        let statuses = || [(); 3].map(|()| playground.ask("GET /", &[]).status);
        assert_eq!(statuses(), [200, 429, 429], "{framework}");

        std::fs::write(&config, rules(3)).unwrap();
        eventually("the reload", || playground.status()["reloads"] == 1);
        assert_eq!(statuses(), [200, 200, 429], "{framework}");

        std::fs::write(&config, "limits.a.rtae = '9/s'").unwrap();
        eventually("the report", || playground.log().contains("rtae"));
        assert!(playground.status()["reload_error"].as_str().unwrap().contains("rtae"));
        assert_eq!(statuses(), [429; 3], "{framework}");
    }
}

const OBSERVED: &str = "
    limits.strict = { rate = '2/day' }
    limits.trial = { rate = '1/day', shadow = true }
    limits.keyed = { rate = '9/day', key = ['user', 'param:id'] }
    backends.db.concurrency = 4
    routes.'/a/{id}' = { limits = ['strict'], backend = 'db' }
    routes.'/b/{id}' = { limits = ['trial', 'keyed'] }";

#[test]
fn the_pages_show_refusals_shadows_and_backends() {
    on_both(Some(&file(OBSERVED)), |playground| {
        assert_eq!([(); 3].map(|()| playground.ask("GET /a/1", &[]).status), [200, 200, 429]);
        assert_eq!([(); 3].map(|()| playground.ask("GET /b/1", &[]).status), [200; 3]);

        let metrics = playground.metrics();
        for (series, value) in [
            (r#"decisions_total{limit="strict",route="/a/{id}",outcome="allowed"}"#, 2.0),
            (r#"decisions_total{limit="strict",route="/a/{id}",outcome="refused"}"#, 1.0),
            (r#"decisions_total{limit="trial",route="/b/{id}",outcome="would_refuse"}"#, 2.0),
            (r#"admitted_total{route="/b/{id}"}"#, 3.0),
            (r#"breaker_state{backend="db"}"#, 0.0),
            (r#"slots_limit{backend="db"}"#, 4.0),
            (r#"slots_in_flight{backend="db"}"#, 0.0),
            (r#"overflow_total{limit="strict"}"#, 0.0),
        ] {
            assert_eq!(
                metrics.get(&format!("limiter_{series}")),
                Some(&value),
                "{series} in {metrics:#?}"
            );
        }

        let status = playground.status();
        let limits = status["limits"].as_array().unwrap();
        let refused = |name| &limits.iter().find(|limit| limit["name"] == name).unwrap()["refused"];
        assert_eq!(
            ["strict", "trial", "keyed"].map(refused),
            [1, 2, 0].map(Value::from).each_ref()
        );
        assert_eq!(status["backends"][0]["breaker"], "closed");
    });
}

#[test]
fn waits_and_redis_show_in_the_metrics() {
    let redis = RedisServer::start();
    for framework in FRAMEWORKS {
        let config = file(&format!(
            "store = {{ url = '{}', prefix = '{framework}', timeout = '30s' }}
             limits.a = {{ algorithm = 'leaky_bucket', rate = '5/s', queue = 9 }}
             routes.'*'.limits = ['a']",
            redis.url()
        ));
        let playground = Playground::start(framework, Some(&config));
        for series in [r#"wait_seconds_sum{limit="a"}"#, "store_latency_seconds_count"] {
            eventually(series, || {
                assert_eq!(playground.ask("GET /", &[]).status, 200);
                playground.metrics()[&format!("limiter_{series}")] > 0.0
            });
        }
        assert_eq!(playground.status()["store"]["up"], true);
    }
}

#[test]
fn varied_paths_and_keys_add_no_series() {
    on_both(Some(&file(OBSERVED)), |playground| {
        let series_after = |visitors: std::ops::Range<u32>| {
            for n in visitors {
                for path in ["a", "b", "unrouted"] {
                    let user = format!("x-demo-user: secret{n}");
                    playground.ask(&format!("GET /{path}/secret{n}?q={n}"), &[&user]);
                }
            }
            playground.metrics().into_keys().collect::<BTreeSet<_>>()
        };
        let before = series_after(0..3);
        assert!(before.iter().any(|series| series.starts_with("limiter_refused_total")));
        assert_eq!(series_after(3..100), before);
        assert!(!format!("{before:?}{}", playground.status()).contains("secret"));
    });
}

#[test]
fn a_flood_of_refusals_is_not_logged_and_leaves_the_pages_open() {
    on_both(Some(&file("limits.a.rate = '1/day'\nroutes.'*'.limits = ['a']")), |playground| {
        assert_eq!([(); 2].map(|()| playground.ask("GET /", &[]).status), [200, 429]);
        let before = playground.log();
        assert!((0..300).all(|_| playground.ask("GET /", &[]).status == 429));
        assert_eq!(playground.log(), before);

        for (target, kind) in
            [("GET /_metrics", "text/plain"), ("GET /_status", "application/json")]
        {
            let page = playground.ask(target, &[]);
            assert_eq!((page.status, page.header("x-ratelimit-limit")), (200, None));
            assert!(page.header("content-type").unwrap().starts_with(kind), "{page:?}");
        }
    });
}

/// A burst of 100 that does not refill within a test. The long timeout keeps a loaded machine from
/// looking like an outage.
fn shared_limit(redis: &RedisServer) -> NamedTempFile {
    file(&format!(
        "store = {{ url = '{}', prefix = 'test', timeout = '30s' }}
         limits.fleet = {{ rate = '1/h', burst = 100 }}
         routes.'*'.limits = ['fleet']",
        redis.url()
    ))
}

/// Raises the limit on open files, often 1,024, for this process and those that it starts.
fn allow_open_files(count: u64) {
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < count) {
        setrlimit(Resource::Nofile, Rlimit { current: Some(count), ..limit }).unwrap();
    }
}

#[test]
fn two_frameworks_on_one_redis_pass_exactly_the_burst_of_2000_concurrent_requests() {
    allow_open_files(4096);
    let redis = RedisServer::start();
    let config = shared_limit(&redis);
    let fleet = FRAMEWORKS.map(|framework| Playground::start(framework, Some(&config)));

    // All are connected before the first is sent, and all are sent before the first is read.
    let open: Vec<_> = fleet.iter().cycle().take(2000).map(Playground::connect).collect();
    let sent: Vec<_> = open.into_iter().map(|connection| connection.send("GET /", &[])).collect();
    let mut statuses = BTreeMap::new();
    for connection in sent {
        *statuses.entry(connection.response().status).or_insert(0) += 1;
    }
    assert_eq!(statuses, BTreeMap::from([(200, 100), (429, 1900)]));
}

#[test]
fn leases_keep_to_the_burst_when_one_of_two_replicas_is_killed() {
    const BURST: usize = 3_000;
    let redis = RedisServer::start();
    let config = file(&format!(
        "store = {{ url = '{}', prefix = 'test', timeout = '30s' }}
         limits.fleet = {{ rate = '1/day', burst = {BURST} }}
         routes.'/'.limits = ['fleet']",
        redis.url()
    ));
    let [doomed, survivor] =
        FRAMEWORKS.map(|framework| Playground::start(framework, Some(&config)));
    let passes = |replica: &Playground| {
        let sent = [(); 16].map(|()| replica.connect().send("GET /", &[]));
        sent.into_iter().map(Connection::response).filter(|own| own.status == 200).count()
    };
    let (mut passed, mut was_leased) = (0, false);
    while passed < BURST / 2 {
        passed += passes(&doomed) + passes(&survivor);
        was_leased |= !redis.query::<Vec<String>>("KEYS *:leases:*").is_empty();
    }
    drop(doomed);
    while let more @ 1.. = passes(&survivor) {
        passed += more;
        assert!(passed <= BURST, "{passed}");
    }
    // The killed replica's lease counts as spent, as does any that a stall has made run out.
    assert!(was_leased && passed > BURST * 6 / 10, "{passed}");
}

#[test]
fn a_live_replica_keeps_its_places_and_a_killed_ones_are_free_within_ten_seconds() {
    let redis = RedisServer::start();
    let config = file(&format!(
        "store = {{ url = '{}', prefix = 'places', timeout = '30s' }}
         limits.exports = {{ algorithm = 'concurrency', in_flight = 3 }}
         routes.'/export'.limits = ['exports']",
        redis.url()
    ));
    let [doomed, survivor] =
        FRAMEWORKS.map(|framework| Playground::start(framework, Some(&config)));
    let _streams = [&survivor, &doomed, &doomed].map(|replica| replica.stream("GET /export"));
    // Redis keeps its own time, and this is longer than it keeps a place that is not renewed.
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(9) {
        assert_eq!(survivor.ask("GET /export", &[]).status, 429);
        thread::sleep(Duration::from_millis(100));
    }

    drop(doomed);
    let killed = Instant::now();
    loop {
        let (asked, response) = (killed.elapsed(), survivor.ask("GET /export", &[]));
        // One place is this request's, and one the surviving stream's.
        if response.header("x-ratelimit-remaining") == Some("1") {
            break;
        }
        assert!(asked < Duration::from_secs(10), "{response:?}");
        thread::sleep(Duration::from_millis(100));
    }
}
