//! Several playgrounds on one Redis.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use limiter_testkit::{RedisServer, allow_open_files};

use crate::support::*;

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

/// A request was admitted at some time between these two.
struct Admission {
    sent: Instant,
    answered: Instant,
}

/// Sends 16 requests at once, and returns those that passed.
fn volley(replica: &Playground) -> Vec<Admission> {
    let sent = [(); 16].map(|()| (Instant::now(), replica.connect().send("GET /", &[])));
    let admitted = |(sent, connection): (_, Connection)| {
        (connection.response().status == 200).then(|| Admission { sent, answered: Instant::now() })
    };
    sent.into_iter().filter_map(admitted).collect()
}

/// The most by which the admissions that were certainly within one interval exceed its refill.
fn peak(mut admissions: Vec<Admission>, per_second: f64) -> f64 {
    admissions.sort_by_key(|own| own.answered);
    let from = |start: Instant| {
        let within = admissions.iter().filter(move |own| own.sent >= start).zip(1..);
        within.map(move |(own, count)| {
            f64::from(count) - per_second * (own.answered - start).as_secs_f64()
        })
    };
    admissions.iter().flat_map(|own| from(own.sent)).fold(0.0, f64::max)
}

#[test]
fn leases_keep_to_the_quota_over_every_interval_through_a_pause_and_a_kill() {
    const BURST: f64 = 1_000.0;
    const PER_SECOND: f64 = 100.0;
    let redis = RedisServer::start();
    let config = file(&format!(
        "store = {{ url = '{}', prefix = 'test', timeout = '30s' }}
         limits.fleet = {{ rate = '{PER_SECOND}/s', burst = {BURST} }}
         routes.'/'.limits = ['fleet']",
        redis.url()
    ));
    let [doomed, paused, steady] =
        ["axum", "actix", "axum"].map(|framework| Playground::start(framework, Some(&config)));
    let mut admissions = Vec::new();
    let mut lease_on = |replica: &Playground| {
        eventually("a lease", || {
            admissions.extend(volley(replica));
            replica.status()["limits"][0]["leases"] == 1
        });
    };
    // The traffic moves on while each still holds tokens.
    lease_on(&doomed);
    drop(doomed);
    lease_on(&paused);
    thread::scope(|scope| {
        scope.spawn(|| paused.pause(Duration::from_millis(600)));
        lease_on(&steady);
    });
    lease_on(&paused);
    // All then take what they can get.
    let storm = |replica| {
        let mut own = Vec::new();
        eventually("refusals", || {
            let passed = Vec::from_iter([(); 8].into_iter().flat_map(|()| volley(replica)));
            let has_refused = passed.len() < 8 * 16;
            own.extend(passed);
            has_refused
        });
        own
    };
    thread::scope(|scope| {
        let storms = [&paused, &steady].map(|replica| scope.spawn(move || storm(replica)));
        admissions.extend(storms.into_iter().flat_map(|own| own.join().unwrap()));
    });
    let peak = peak(admissions, PER_SECOND);
    println!("the worst interval passed {peak:.1} more than its refill");
    assert!(peak <= BURST && peak > BURST / 2.0, "{peak}");
}
