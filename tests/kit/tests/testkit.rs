//! Other tests prove nothing unless the faults that they ask for really happen.

use std::io::ErrorKind;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use limiter_testkit::redis::{self, Connection, RedisResult};
use limiter_testkit::{Fault, FaultProxy, Logs, Misses, RedisServer, eventually};

const PATIENCE: Duration = Duration::from_secs(30);

fn connect(url: String) -> Connection {
    redis::Client::open(url).unwrap().get_connection().unwrap()
}

fn proxied() -> (RedisServer, FaultProxy, Connection) {
    let server = RedisServer::start();
    let proxy = FaultProxy::start(server.addr());
    let connection = connect(proxy.url());
    (server, proxy, connection)
}

fn increment(connection: &mut Connection) -> RedisResult<u32> {
    redis::cmd("INCR").arg("count").query(connection)
}

fn count(server: &RedisServer) -> Option<u32> {
    redis::cmd("GET").arg("count").query(&mut server.connection()).unwrap()
}

fn assert_increment_times_out(connection: &mut Connection) {
    connection.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
    assert!(increment(connection).unwrap_err().is_timeout());
}

#[test]
fn a_restarted_server_is_empty() {
    let server = RedisServer::start();
    let mut connection = server.connection();
    increment(&mut connection).unwrap();
    server.kill();
    assert!(increment(&mut connection).is_err());
    server.restart();
    assert_eq!(count(&server), None);
    assert!(server.cpu_time() < PATIENCE);
}

#[test]
fn a_frozen_server_runs_commands_when_it_thaws() {
    let server = RedisServer::start();
    let mut connection = server.connection();
    server.freeze();
    assert_increment_times_out(&mut connection);
    server.thaw();
    eventually("the command runs", PATIENCE, || count(&server) == Some(1));
}

#[test]
#[should_panic(expected = "no-such-option")]
fn a_server_that_cannot_start_shows_its_log() {
    RedisServer::start_with(&["--no-such-option", "1"]);
}

#[test]
fn a_silent_proxy_forwards_nothing() {
    let (server, proxy, mut connection) = proxied();
    let before = proxy.request_bytes();
    proxy.set(Fault::Silent);
    assert_increment_times_out(&mut connection);
    assert_eq!((count(&server), proxy.request_bytes()), (None, before));
}

#[test]
fn unread_requests_arrive_when_reading_resumes() {
    let (server, proxy, mut connection) = proxied();
    proxy.set(Fault::StopReading);
    assert_increment_times_out(&mut connection);
    assert_eq!(count(&server), None);
    proxy.set(Fault::None);
    eventually("the command runs", PATIENCE, || count(&server) == Some(1));
}

#[test]
fn a_delayed_reply_arrives_late() {
    let (_server, proxy, mut connection) = proxied();
    let (delay, start, before) = (Duration::from_millis(50), Instant::now(), proxy.reply_bytes());
    proxy.set(Fault::Delay(delay));
    assert_eq!(increment(&mut connection), Ok(1));
    assert!(start.elapsed() >= delay);
    assert_eq!(proxy.reply_bytes() - before, ":1\r\n".len());
}

#[test]
fn a_refusing_proxy_cuts_refuses_and_comes_back() {
    let (_server, proxy, mut connection) = proxied();
    proxy.set(Fault::Refuse);
    assert!(increment(&mut connection).is_err());
    eventually("connections are refused", PATIENCE, || {
        TcpStream::connect(proxy.addr())
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    });
    proxy.set(Fault::None);
    assert_eq!(increment(&mut connect(proxy.url())), Ok(1));
    assert_eq!(proxy.connections(), 2);
}

#[test]
fn a_command_whose_reply_was_cut_has_run() {
    let (server, proxy, mut connection) = proxied();
    proxy.set(Fault::CutBeforeReply);
    assert!(increment(&mut connection).is_err());
    assert_eq!(count(&server), Some(1));
}

#[test]
fn each_pipelined_command_gets_the_fixed_answer() {
    let (server, proxy, mut connection) = proxied();
    proxy.set(Fault::Answer(b":7\r\n".to_vec()));
    let replies =
        redis::pipe().incr("count", 1).set("large", "*1\r\n".repeat(20_000)).query(&mut connection);
    assert_eq!(replies, Ok((7, 7)));
    assert_eq!(count(&server), None);
}

#[test]
fn only_new_connections_follow_a_new_upstream() {
    let (first, proxy, mut old) = proxied();
    let second = RedisServer::start();
    proxy.point_at(second.addr());
    increment(&mut old).unwrap();
    increment(&mut connect(proxy.url())).unwrap();
    assert_eq!((count(&first), count(&second)), (Some(1), Some(1)));
}

#[test]
fn logs_come_from_the_threads_asked_for() {
    let (mine, all) = (Logs::this_thread(), Logs::all_threads());
    tracing::warn!(limit = "here", "event");
    std::thread::spawn(|| tracing::trace!(limit = "there", "event")).join().unwrap();
    assert_eq!(mine.text().trim(), r#"WARN testkit: event limit="here""#);
    assert_eq!(all.count("event"), 2);
}

#[test]
#[should_panic(expected = "\n1: slow\n3: shed")]
fn misses_fail_a_test_and_are_all_listed() {
    let mut misses = Misses::default();
    for (is_met, case, found) in [(false, 1, "slow"), (true, 2, "fine"), (false, 3, "shed")] {
        misses.check(is_met, case, found);
    }
}
