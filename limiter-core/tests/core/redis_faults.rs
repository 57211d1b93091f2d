//! What each kind of sick server costs a request, and for how long.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use limiter_core::{OnOutage, RedisLimiter, StoreErrorKind as Kind};
use limiter_testkit::{Fault, FaultProxy, RedisServer, eventually_async, redis};
use tokio::time::sleep;

use crate::support::shared::*;
use crate::support::{HOUR, SECOND, Started, ms, token};

const TIMEOUT: Duration = Duration::from_millis(100);
/// `TIMEOUT` and slack for scheduling, yet well below the second that a dial may take.
const LONGEST_WAIT: Duration = Duration::from_millis(300);
const BURST: u64 = 10;

fn hasty(url: String, mode: OnOutage) -> RedisLimiter {
    replica(strict(url).timeout(TIMEOUT).on_outage(mode), token(1, HOUR, BURST))
}

/// Lets `span` pass in short sleeps, so that time in which this thread could not run is left out.
async fn pass(span: Duration, mut each_step: impl FnMut()) {
    for _ in 0..span.as_millis() / 5 {
        each_step();
        sleep(ms(5)).await;
    }
}

async fn within<T>(span: Duration, what: &str, future: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        output = future => output,
        () = pass(span, || {}) => panic!("not within {span:?}: {what}"),
    }
}

/// Checks a new key each time until none waits any more, and returns how many there were.
async fn until_nothing_waits(limiter: &RedisLimiter) -> u64 {
    let mut keys = 0;
    while !skips_redis(limiter) {
        assert!(keys < 200, "requests still wait for Redis");
        let checks = join_all((keys..keys + 10).map(|key| limiter.check(key)));
        within(LONGEST_WAIT, "the checks end", checks).await;
        keys += 10;
    }
    keys
}

async fn assert_charged_once_at_most(limiter: &RedisLimiter, keys: u64) {
    for key in 0..keys {
        let mut left = None;
        let answers = async || {
            left = limiter.peek(key).await.ok().map(|decision| decision.remaining());
            left.is_some()
        };
        eventually_async("Redis answers", PATIENCE, answers).await;
        assert!(left >= Some(BURST - 1), "key {key} has {left:?} of {BURST} left");
    }
}

/// The course of every outage, from the moment of the fault.
async fn rides_out(limiter: &RedisLimiter, causes: &[Kind], mend: impl FnOnce()) {
    let keys = until_nothing_waits(limiter).await;
    // Longer than from one probe to the next.
    pass(ms(600), || {
        let error = limiter.check("ann").now_or_never().expect("no wait").unwrap_err();
        assert!(causes.contains(&error.kind()), "{error:?}");
    })
    .await;
    mend();
    within(2 * SECOND, "Redis is in use again", until_reachable(limiter)).await;
    assert_charged_once_at_most(limiter, keys).await;
}

async fn connected(url: String) -> RedisLimiter {
    let limiter = hasty(url, OnOutage::Refuse);
    until_reachable(&limiter).await;
    limiter
}

#[tokio::test]
async fn a_killed_server_is_ridden_out() {
    let server = RedisServer::start();
    let limiter = connected(server.url()).await;
    server.kill();
    rides_out(&limiter, &[Kind::Unreachable, Kind::Disconnected], || server.restart()).await;
}

#[tokio::test]
async fn a_server_that_is_absent_at_the_start_is_ridden_out() {
    let (_server, proxy) = behind_proxy(Fault::Refuse);
    let limiter = hasty(proxy.url(), OnOutage::Refuse);
    rides_out(&limiter, &[Kind::Unreachable], || proxy.set(Fault::None)).await;
}

#[tokio::test]
async fn a_frozen_server_is_ridden_out() {
    let server = RedisServer::start();
    let limiter = connected(server.url()).await;
    server.freeze();
    rides_out(&limiter, &[Kind::Timeout], || server.thaw()).await;
}

#[tokio::test]
async fn a_slow_or_silent_server_is_ridden_out() {
    let scenario = async |fault| {
        let (_server, proxy) = behind_proxy(Fault::None);
        let limiter = connected(proxy.url()).await;
        proxy.set(fault);
        rides_out(&limiter, &[Kind::Timeout], || proxy.set(Fault::None)).await;
    };
    join_all([Fault::Delay(5 * TIMEOUT), Fault::Silent, Fault::StopReading].map(scenario)).await;
}

#[tokio::test]
async fn a_demoted_server_is_left_for_the_promoted_one() {
    let ((demoted, proxy), promoted) = (behind_proxy(Fault::None), RedisServer::start());
    let limiter = connected(proxy.url()).await;
    let primary = (promoted.addr().ip().to_string(), promoted.addr().port());
    redis::cmd("REPLICAOF").arg(primary).exec(&mut demoted.connection()).unwrap();
    // A new replica is busy while it loads its primary's data.
    rides_out(&limiter, &[Kind::ReadOnly, Kind::Busy], || proxy.point_at(promoted.addr())).await;
    let is_stored = async || limiter.check("bob").await.is_ok();
    eventually_async("a charge is stored", PATIENCE, is_stored).await;
    assert_eq!(bucket_keys(&promoted).len(), 1);
}

#[tokio::test]
async fn a_server_out_of_memory_is_ridden_out() {
    let server = RedisServer::start();
    let limiter = connected(server.url()).await;
    let cap = |bytes: u64| {
        redis::cmd("CONFIG").arg(("SET", "maxmemory", bytes)).exec(&mut server.connection())
    };
    cap(1).unwrap();
    rides_out(&limiter, &[Kind::OutOfMemory], || cap(0).unwrap()).await;
}

#[tokio::test]
async fn errors_and_replies_of_the_wrong_shape_are_ridden_out() {
    let server = RedisServer::start();
    let scenario = async |(reply, cause): (&str, Kind)| {
        let proxy = FaultProxy::start(server.addr());
        let (strict, local) = (connected(proxy.url()).await, hasty(proxy.url(), OnOutage::Local));
        proxy.set(Fault::Answer(format!("{reply}\r\n").into()));
        assert_eq!(passes(&local, reply, 20).await as u64, BURST, "{reply}");
        rides_out(&strict, &[cause], || proxy.set(Fault::None)).await;
    };
    let replies = [
        ("-OOM command not allowed when used memory > 'maxmemory'.", Kind::OutOfMemory),
        ("-LOADING Redis is loading the dataset in memory", Kind::Busy),
        ("-BUSY Redis is busy running a script.", Kind::Busy),
        ("-WRONGTYPE Operation against a key holding the wrong kind of value", Kind::Protocol),
        ("+OK", Kind::Protocol),
        ("*1\r\n:1", Kind::Protocol),
        ("$8\r\n\0\0\0\0\0\0\0\0", Kind::Protocol),
    ];
    join_all(replies.map(scenario)).await;
}

#[tokio::test]
async fn requests_that_timed_out_in_the_queue_are_not_sent_later() {
    // A stall is told by the last round trip. If a busy machine has made that slow, all 32 calls of 128 may go out.
    for _ in 0..5 {
        let server = RedisServer::start();
        let limiter = connected(server.url()).await;
        server.freeze();
        let checks = join_all((0..10_000).map(|key| limiter.check(key)));
        assert!(within(LONGEST_WAIT, "the checks end", checks).await.iter().all(Result::is_err));
        server.thaw();
        until_reachable(&limiter).await;
        match bucket_keys(&server).len() {
            ..=1_000 => return,
            charged => assert!(charged < 5_000, "{charged} were sent"),
        }
    }
    panic!("the stall never held requests back");
}

#[tokio::test]
async fn the_queue_is_bounded_and_those_who_leave_it_are_not_charged() {
    let server = RedisServer::start();
    let limiter = replica(strict(server.url()), token(1, HOUR, 100_000));
    until_reachable(&limiter).await;
    server.freeze();
    let mut waiting = Vec::new();
    let error = loop {
        assert!(waiting.len() < 100_000, "the queue has no end");
        let mut check = Started::new(limiter.check("ann"));
        match check.output() {
            Some(answer) => break answer.clone().unwrap_err(),
            None => waiting.push(check),
        }
    };
    assert_eq!(error.kind(), Kind::QueueFull);
    drop(waiting);
    server.thaw();
    until_reachable(&limiter).await;
    assert_eq!(limiter.peek("ann").await.unwrap().remaining(), 100_000);
}

#[tokio::test]
async fn a_slow_server_is_not_stormed_with_connections() {
    let (_server, proxy) = behind_proxy(Fault::None);
    let limiter = connected(proxy.url()).await;
    let before = proxy.connections();
    proxy.set(Fault::Delay(2 * TIMEOUT));
    pass(2 * SECOND, || {
        let limiter = limiter.clone();
        tokio::spawn(async move { join_all((0..3).map(|key| limiter.check(key))).await });
    })
    .await;
    let dials = proxy.connections() - before;
    assert!(dials <= 5, "{dials} dials");
}

#[tokio::test]
async fn rare_timeouts_begin_no_outage() {
    let server = RedisServer::start();
    let limiter = connected(server.url()).await;
    for _ in 0..6 {
        server.freeze();
        let checks = join_all((0..20).map(|key| limiter.peek(key))).await;
        server.thaw();
        assert!(checks.into_iter().all(|check| check.unwrap_err().kind() == Kind::Timeout));
        assert!(!skips_redis(&limiter));
        until_reachable(&limiter).await;
    }
}

#[tokio::test]
async fn a_call_that_ran_unanswered_and_then_passed_locally_is_charged_once() {
    let (server, proxy) = behind_proxy(Fault::None);
    let limiter = replica(strict(proxy.url()).on_outage(OnOutage::Local), token(1, HOUR, BURST));
    until_reachable(&limiter).await;
    proxy.set(Fault::CutBeforeReply);
    assert!(limiter.check("ann").await.unwrap().is_allowed());
    proxy.set(Fault::None);
    until_reachable(&limiter).await;
    assert_eq!(bucket_keys(&server).len(), 1, "the call ran");
    assert!(limiter.check("ann").await.unwrap().is_allowed());
    assert_eq!(limiter.peek("ann").await.unwrap().remaining(), BURST - 2);
}
