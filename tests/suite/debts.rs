//! What Redis is told, and when, of costs that were settled or granted while it was unreachable.

use futures_util::FutureExt;
use futures_util::future::join_all;
use limiter_testkit::{Fault, FaultProxy, RedisServer, eventually_async};
use limiter_tower::{Config, Gate, StoreConfig};

use crate::harness::{PATIENCE, Rig, SECOND, Server, Site, build, one_limit, until_left};

cases!(redis:
    a_stream_that_ends_in_an_outage_is_charged_once,
    good_logins_that_end_in_an_outage_are_refunded_once,
    a_stream_that_a_share_granted_is_charged_once,
    the_first_request_after_an_outage_sees_its_refunds,
    requests_wait_for_holds_until_redis_shows_the_refund,
    debts_outlast_new_store_settings,
    debts_outlast_their_limit,
    a_clean_exit_delivers_what_it_can,
    the_last_request_under_old_rules_does_not_wait_for_redis,
        the_last_request_under_a_removed_store_does_not_wait_for_it,
    a_debt_from_memory_outlasts_a_refill_time_in_redis,
    a_move_from_memory_forgives_nothing,
    a_burst_that_was_spent_in_memory_stays_spent_in_redis,
    a_refusal_in_memory_tells_the_longer_wait_in_redis,
    a_flood_that_memory_refuses_hardly_reaches_redis,
);

const METERED: &str =
    "limits.only = { rate = '10/day', burst = 100000, key = 'user', metered = true, lease = false }
                       routes.'*'.limits = [{ name = 'only', cost = 2000 }]";
const LOGIN: &str = "rate = '8/day', key = 'user', charge_on = [401]";

#[derive(Debug, Clone)]
enum Outage {
    Frozen,
    OutOfMemory,
    Failover,
    Network(Fault),
}

const OUTAGES: [Outage; 7] = [
    Outage::Frozen,
    Outage::OutOfMemory,
    Outage::Failover,
    Outage::Network(Fault::Refuse),
    Outage::Network(Fault::Silent),
    Outage::Network(Fault::StopReading),
    Outage::Network(Fault::CutBeforeReply),
];
const REFUSED: Outage = Outage::Network(Fault::Refuse);

/// A replica with a Redis of its own, and a second replica that only looks.
struct Service {
    server: Server,
    gate: Gate,
    observer: Gate,
    outage: Outage,
    store: StoreConfig,
    proxy: FaultProxy,
    master: RedisServer,
    standby: Option<RedisServer>,
}

impl Service {
    async fn start(rig: &Rig, rules: &str, outage: Outage) -> Self {
        let master = RedisServer::start_with(&["--repl-diskless-sync-delay", "0"]);
        let standby = matches!(outage, Outage::Failover).then(RedisServer::start);
        standby
            .iter()
            .for_each(|own| own.run(&format!("REPLICAOF 127.0.0.1 {}", master.addr().port())));
        let proxy = FaultProxy::start(master.addr());
        let store = StoreConfig::url(proxy.url(), rig.unique("debts")).timeout(SECOND / 2);
        let gate = build(rig.builder(rules).store(store.clone()));
        let direct = standby.as_ref().unwrap_or(&master).url();
        let direct = StoreConfig::url(direct, rig.unique("debts")).timeout(PATIENCE);
        let observer = build(rig.builder(rules).store(direct));
        eventually_async("Redis is in use", PATIENCE, async || gate.ready().await.is_ok()).await;
        let server = rig.serve_site(Site::behind(&gate));
        Self { server, gate, observer, outage, store, proxy, master, standby }
    }

    fn fail(&self) {
        match (&self.outage, &self.standby) {
            (Outage::Network(fault), _) => self.proxy.set(fault.clone()),
            (Outage::OutOfMemory, _) => self.master.run("CONFIG SET maxmemory 1"),
            (_, Some(standby)) => {
                standby.catch_up_with(&self.master);
                self.master.kill();
            }
            (_, None) => self.master.freeze(),
        }
    }

    async fn until_noticed(&self) {
        let limit = self.gate.limit("only").unwrap();
        let noticed = async || {
            limit.peek("nobody").await.is_err() && limit.peek("nobody").now_or_never().is_some()
        };
        eventually_async("the outage is noticed", PATIENCE, noticed).await;
    }

    fn mend(&self) {
        match (&self.outage, &self.standby) {
            (Outage::Network(_), _) => self.proxy.set(Fault::None),
            (Outage::OutOfMemory, _) => self.master.run("CONFIG SET maxmemory 0"),
            (_, Some(standby)) => {
                standby.run("REPLICAOF NO ONE");
                self.proxy.point_at(standby.addr());
            }
            (_, None) => self.master.thaw(),
        }
    }

    /// Redis comes to hold `left` with no request for the key, and a repeated correction, which
    /// would be sent ahead of this replica's own peek, does not change that.
    async fn assert_delivered(&self, left: u64) {
        for (gate, is_own) in [(&self.observer, false), (&self.gate, true)] {
            let limit = gate.limit("only").unwrap();
            let holds = async || {
                let Ok(found) = limit.peek("ann").await else { return false };
                assert!(!is_own || found.remaining() == left, "{:?}: {found:?}", self.outage);
                found.remaining() == left
            };
            eventually_async(&format!("{:?}: {left} are left", self.outage), PATIENCE, holds).await;
        }
    }

    /// A stream that reports 90,000 ends during an outage, which goes on.
    async fn stream_into_outage(&self) {
        let request = self.server.get("/").user("ann").stream("it").used_later(90_000);
        let mut stream = request.open().await.unwrap();
        stream.chunk().await;
        self.fail();
        self.server.handler.release("it");
        stream.finish().await.unwrap();
        self.until_noticed().await;
    }

    /// Three logins fail, and five good ones end during an outage, which goes on.
    async fn log_in_into_outage(&self) {
        let login = self.server.post("/").user("ann");
        assert_eq!(login.clone().answer(401).times(3).await, [401; 3]);
        let mut held = Vec::new();
        for _ in 0..5 {
            held.push(self.server.begin(login.clone().hold("all")).await);
        }
        self.server.handler.until("all run", |seen| seen.running == 5).await;
        self.fail();
        self.server.handler.release("all");
        for login in held {
            assert_eq!(login.response().await.status, 200);
        }
        self.until_noticed().await;
    }
}

async fn a_stream_that_ends_in_an_outage_is_charged_once(rig: &Rig) {
    join_all(OUTAGES.map(async |outage| {
        let service = Service::start(rig, METERED, outage).await;
        service.stream_into_outage().await;
        let from_share = service.server.get("/").user("ann").used(0).await;
        assert!(from_share.left_of().0 <= 8_000, "{:?}", service.outage);
        service.mend();
        service.assert_delivered(10_000).await;
    }))
    .await;
}

async fn good_logins_that_end_in_an_outage_are_refunded_once(rig: &Rig) {
    join_all(OUTAGES.map(async |outage| {
        let service = Service::start(rig, &one_limit(LOGIN), outage).await;
        service.log_in_into_outage().await;
        let from_share = service.server.post("/").user("ann").status().await;
        assert_eq!(from_share, 200, "{:?}", service.outage);
        service.mend();
        service.assert_delivered(5).await;
    }))
    .await;
}

async fn a_stream_that_a_share_granted_is_charged_once(rig: &Rig) {
    for (used, left) in [(90_000, 10_000), (500, 99_500)] {
        let service = Service::start(rig, METERED, REFUSED).await;
        service.fail();
        service.until_noticed().await;
        let request = service.server.get("/").user("ann").stream("it").used_later(used);
        let mut stream = request.open().await.unwrap();
        stream.chunk().await;
        service.mend();
        service.assert_delivered(98_000).await;
        service.server.handler.release("it");
        stream.finish().await.unwrap();
        service.assert_delivered(left).await;
    }
}

async fn the_first_request_after_an_outage_sees_its_refunds(rig: &Rig) {
    let service = Service::start(rig, &one_limit(LOGIN), REFUSED).await;
    service.log_in_into_outage().await;
    service.mend();
    service.gate.ready().await.unwrap();
    assert_eq!(service.server.post("/").user("ann").await.left_of(), (4, 8));
}

async fn requests_wait_for_holds_until_redis_shows_the_refund(rig: &Rig) {
    let server = rig.serve(&one_limit("rate = '2/day', key = 'user', charge_on = [401]"));
    // A loaded machine may outlast the wait, but nobody is ever sent away for the bucket's hours.
    for response in
        join_all(vec![server.post("/").user("ann"); 40].into_iter().map(async |r| r.await)).await
    {
        assert!(response.status == 200 || response.number("retry-after") == 1);
    }
    assert!(server.handler.runs() > 2);
}

async fn debts_outlast_new_store_settings(rig: &Rig) {
    let service = Service::start(rig, METERED, REFUSED).await;
    service.stream_into_outage().await;
    let store = service.store.clone().timeout(SECOND);
    service.gate.reload(rig.config(METERED).store(store)).unwrap();
    assert!(service.server.get("/").user("ann").used(0).await.left_of().0 <= 8_000);
    service.mend();
    service.assert_delivered(10_000).await;
}

async fn debts_outlast_their_limit(rig: &Rig) {
    let service = Service::start(rig, METERED, REFUSED).await;
    service.stream_into_outage().await;
    let renamed = rig.config(&METERED.replace("only", "other"));
    service.gate.reload(renamed.store(service.store.clone())).unwrap();
    service.mend();
    until_left(&service.observer, "ann", 10_000).await;
}

async fn a_clean_exit_delivers_what_it_can(rig: &Rig) {
    let service = Service::start(rig, METERED, REFUSED).await;
    service.stream_into_outage().await;
    service.mend();
    service.gate.ready().await.unwrap();
    drop((service.server, service.gate));
    until_left(&service.observer, "ann", 10_000).await;
}

async fn the_last_request_under_old_rules_does_not_wait_for_redis(rig: &Rig) {
    let service = Service::start(rig, METERED, Outage::Frozen).await;
    let store = service.store.clone().timeout(PATIENCE);
    let mut fastest = PATIENCE;
    // A drop that blocks takes a whole second every time, whereas a loaded machine does not.
    for name in ["first", "second", "third"] {
        service.gate.reload(rig.config(METERED).store(store.clone())).unwrap();
        service.gate.ready().await.unwrap();
        let request = service.server.get("/").user("ann").stream(name).used_later(30_000);
        let mut stream = request.open().await.unwrap();
        stream.chunk().await;
        let renamed = rig.config(&METERED.replace("only", "other"));
        service.gate.reload(renamed.store(store.clone())).unwrap();
        service.fail();
        let began = std::time::Instant::now();
        service.server.handler.release(name);
        stream.finish().await.unwrap();
        fastest = fastest.min(began.elapsed());
        service.mend();
    }
    assert!(fastest < SECOND, "{fastest:?}");
    until_left(&service.observer, "ann", 10_000).await;
}

async fn the_last_request_under_a_removed_store_does_not_wait_for_it(rig: &Rig) {
    let redis = RedisServer::start();
    let store = format!("store = {{ url = '{}', prefix = 'gone', timeout = '20s' }}", redis.url());
    let (shared, alone) = (format!("{store}\n{METERED}"), METERED);
    let gate = Gate::from_toml(alone).unwrap();
    let (server, mut fastest) = (rig.serve_site(Site::behind(&gate)), PATIENCE);
    for name in ["first", "second", "third"] {
        gate.reload(Config::from_toml(&shared).unwrap()).unwrap();
        gate.ready().await.unwrap();
        let request = server.get("/").user(name).stream(name).used_later(30_000);
        let mut stream = request.open().await.unwrap();
        stream.chunk().await;
        gate.reload(Config::from_toml(alone).unwrap()).unwrap();
        redis.freeze();
        let began = std::time::Instant::now();
        server.handler.release(name);
        stream.finish().await.unwrap();
        fastest = fastest.min(began.elapsed());
        redis.thaw();
    }
    assert!(fastest < SECOND, "{fastest:?}");
}

async fn a_debt_from_memory_outlasts_a_refill_time_in_redis(rig: &Rig) {
    let rules = |store| {
        one_limit(&format!("rate = '10/s', burst = 1, key = 'user', metered = true{store}"))
    };
    let (server, gate) = rig.serve_gate(&rules(", store = 'memory'"));
    assert_eq!(server.get("/").user("ann").used(36_000).await.status, 200);
    let limit = gate.limit("only").unwrap();
    let is_settled = async || limit.peek("ann").await.unwrap().retry_after() > Some(60 * SECOND);
    eventually_async("the cost is settled", PATIENCE, is_settled).await;
    gate.reload(rig.config(&rules(""))).unwrap();
    rig.wait(SECOND / 4).await;
    let refused = server.get("/").user("ann").await;
    assert_eq!((refused.status, refused.number("retry-after").div_ceil(600)), (429, 6));
}

async fn a_move_from_memory_forgives_nothing(rig: &Rig) {
    let rules = |store| one_limit(&format!("rate = '9/day', key = 'user'{store}"));
    let (in_memory, in_redis) = (rules(", store = 'memory'"), rules(""));
    let (server, gate) = rig.serve_gate(&in_memory);
    assert_eq!(server.get("/").user("ann").times(3).await, [200; 3]);
    for (rules, left) in [(&in_redis, 5), (&in_redis, 4), (&in_memory, 3), (&in_redis, 2)] {
        gate.reload(rig.config(rules)).unwrap();
        assert_eq!(server.get("/").user("ann").await.left_of(), (left, 9));
    }
    until_left(&rig.gate(&in_redis), "ann", 2).await;
    assert_eq!(server.get("/").user("bob").await.left_of(), (8, 9));
}

async fn a_burst_that_was_spent_in_memory_stays_spent_in_redis(rig: &Rig) {
    let rules = |store| one_limit(&format!("rate = '3/day', key = 'user'{store}"));
    let (server, gate) = rig.serve_gate(&rules(", store = 'memory'"));
    let request = server.get("/").user("ann");
    assert_eq!(request.clone().times(4).await, [200, 200, 200, 429]);
    gate.reload(rig.config(&rules(""))).unwrap();
    for response in join_all(vec![request; 20].into_iter().map(async |r| r.await)).await {
        // Redis counts the debt from when it hears of it, so the wait grows by the time in transit.
        let off_by = response.number("retry-after").abs_diff(8 * 3_600);
        assert_eq!(response.status, 429);
        assert!(off_by <= PATIENCE.as_secs(), "off by {off_by} s");
    }
    until_left(&rig.gate(&rules("")), "ann", 0).await;
}

const BOTH_STORES: &str = "limits.own = { rate = '1/min', key = 'global', store = 'memory' }
                           limits.only = { rate = '1/day', key = 'user' }
                           routes.'*'.limits = ['own', 'only']";

async fn a_refusal_in_memory_tells_the_longer_wait_in_redis(rig: &Rig) {
    let (server, other) = (rig.serve(BOTH_STORES), rig.serve(BOTH_STORES));
    assert_eq!(other.get("/").user("ann").status().await, 200);
    assert_eq!(server.get("/").user("bob").status().await, 200);
    let hours = async |user| server.get("/").user(user).await.number("retry-after").div_ceil(3_600);
    // Only Redis knows of Ann, and nobody of Cat.
    assert_eq!([hours("ann").await, hours("ann").await, hours("cat").await], [24, 24, 1]);
    rig.redis().kill();
    assert_eq!([hours("bob").await, hours("bob").await, hours("dan").await], [24, 24, 1]);
}

async fn a_flood_that_memory_refuses_hardly_reaches_redis(rig: &Rig) {
    let server = rig.serve(BOTH_STORES);
    assert_eq!(server.get("/").user("bob").status().await, 200);
    for (users, per_second) in [(1, 1), (400, 32)] {
        rig.redis().record_commands();
        let start = std::time::Instant::now();
        for user in (0..users).cycle().take(400) {
            assert_eq!(server.get("/").user(&format!("{user}")).status().await, 429);
        }
        let log = format!(
            "{:?}",
            rig.redis().query::<limiter_testkit::redis::Value>("SLOWLOG GET 100000")
        );
        // A peek is logged twice: as the script's call, and as its MGET.
        let peeks = log.matches(":bucket:only:").count() as u64 / 2;
        let allowed = per_second * (start.elapsed().as_secs() + 2);
        assert!((1..=allowed).contains(&peeks), "{peeks} peeks for {users} keys");
    }
}
