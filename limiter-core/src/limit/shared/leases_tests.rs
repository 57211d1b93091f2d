//! Leases on a real server, from a replica whose time the tests set.

use limiter_testkit::{RedisServer, eventually};

use super::super::readings::CachedReading;
use super::*;
use crate::algorithms::demand::{Demand, Reading};
use crate::metrics::Labels;
use crate::store::redis::StoreConfig;
use crate::values::time::ManualClock;

const PATIENCE: Duration = Duration::from_secs(30);
const BURST: u64 = 100_000;
/// The size of a new lease for requests that cost 1.
const FIRST: u64 = 128;
const ANN: Digest = Digest(1);
const BOB: Digest = Digest(2);

fn quota(burst: u64) -> Quota {
    Quota::token_bucket(1, Duration::from_secs(3_600)).unwrap().with_burst(burst).unwrap()
}

struct Replica {
    leases: Arc<Leases>,
    tier: Tier,
    time: ManualClock,
    redis: Redis,
    server: RedisServer,
}

impl Replica {
    fn new() -> Self {
        let (server, time) = (RedisServer::start(), ManualClock::new());
        let redis = Redis::new(StoreConfig::url(server.url(), "shop").timeout(PATIENCE)).unwrap();
        let (state, tier) = LimitState::new("api", Labels::NONE, quota(BURST), 1_000, time.clock());
        let mut outbox = Outbox::new(&redis, &state);
        Arc::get_mut(&mut outbox).unwrap().clock = time.clock();
        Self { leases: Leases::new(&state, &outbox), tier, time, redis, server }
    }

    /// One that starts no task, so that the test makes every call.
    fn by_hand() -> Self {
        let own = Self::new();
        own.leases.queue.lock().is_renewing = true;
        own
    }

    fn now(&self) -> Moment {
        self.time.clock().now()
    }

    fn miss(&self, key: Digest, tier: &Tier, requests: u8) {
        for _ in 0..requests {
            self.leases.miss(key, &EncodedKey::of(key.0), tier, 1, &self.redis, self.now());
        }
    }

    fn make_busy(&self, key: Digest) {
        self.miss(key, &self.tier, BUSY_REQUESTS);
    }

    fn renew(&self) -> impl Future<Output = ()> + use<> {
        self.leases.send(&self.redis, self.leases.survey(Lease::renewal))
    }

    async fn lease(&self, key: Digest) {
        self.make_busy(key);
        self.renew().await;
    }

    fn take(&self, key: Digest, cost: u64) -> Option<LeaseCharge> {
        self.leases.take(key, &self.tier.quota, cost)
    }

    /// Empties the key's lease, and returns what it had.
    fn drain(&self, key: Digest) -> u64 {
        BURST - self.leases.take_more(key, &self.tier.quota, BURST)
    }

    /// The tokens that the key's share has spent, rounded up.
    fn share_spent(&self, digest: Digest) -> Ticks {
        let share = KeyRef { table: &self.leases.state.table, tier: &self.tier, digest };
        share.read(None, self.now()).backlog.div_ceil(self.tier.quota.ticks_of(1))
    }

    fn has_task(&self) -> bool {
        Arc::strong_count(&self.leases) > 1
    }
}

#[test]
fn a_key_is_leased_once_it_is_busy_if_its_bucket_is_large_and_there_is_room() {
    let own = Replica::by_hand();
    let count_after = |key, tier, requests| {
        own.miss(Digest(key), tier, requests);
        own.leases.count()
    };
    let small = own.leases.state.tier(quota(999));
    assert_eq!(count_after(1, &small, 20), 0);
    for key in [2, 3] {
        let counts = [7, 1, 20].map(|requests| count_after(key, &own.tier, requests) as u64);
        assert_eq!(counts, [key - 2, key - 1, key - 1]);
    }
    assert_eq!(own.leases.queue.lock().due, [Digest(2), Digest(3)]);
    own.leases.count.store(MAX_LEASES - 1, Relaxed);
    assert_eq!([4, 5].map(|key| count_after(key, &own.tier, 8)), [MAX_LEASES; 2]);
}

#[test]
fn a_key_that_two_threads_find_busy_has_one_lease() {
    let own = Replica::by_hand();
    own.make_busy(ANN);
    // As the second thread saw it, before the first had added the lease.
    own.leases.count.store(0, Relaxed);
    own.make_busy(ANN);
    assert_eq!(own.leases.survey(Lease::renewal).len(), 1);
}

#[test]
fn keys_are_spread_over_the_shards() {
    let own = Replica::by_hand();
    (0..2 * SHARDS as u64).for_each(|key| own.make_busy(Digest(key << 32 | key)));
    assert_eq!(own.leases.shards.each_ref().map(|shard| shard.lock().len()), [2; SHARDS]);
}

#[tokio::test]
async fn charges_and_their_changes_come_out_of_the_keys_own_lease() {
    let own = Replica::by_hand();
    own.lease(ANN).await;
    let charge = own.take(ANN, 20).unwrap();
    assert!(own.take(BOB, 1).is_none() && !own.leases.give_back(BOB, &charge, 5));
    assert!(own.leases.give_back(ANN, &charge, 5));
    assert_eq!([ANN, BOB].map(|key| own.drain(key)), [FIRST - 15, 0]);
}

#[tokio::test]
async fn a_lease_is_stored_under_its_limit_and_the_share_follows_the_bucket() {
    let own = Replica::by_hand();
    own.lease(ANN).await;
    let keys = |pattern| own.server.query::<Vec<String>>(&format!("KEYS {pattern}")).len();
    assert_eq!([keys("shop:v1:bucket:api:*"), keys("[^s]*")], [1, 0]);
    assert_eq!(own.share_spent(ANN), FIRST.into());
}

#[tokio::test]
async fn an_answer_under_an_earlier_quota_leaves_the_share_alone() {
    let own = Replica::by_hand();
    own.make_busy(ANN);
    let answer = own.renew();
    own.miss(ANN, &own.leases.state.tier(quota(2 * BURST)), 1);
    answer.await;
    assert_eq!((own.share_spent(ANN), own.drain(ANN)), (0, 0));
}

#[tokio::test]
async fn a_new_lease_takes_neither_the_answers_nor_the_refunds_of_a_forgotten_one() {
    let own = Replica::by_hand();
    own.lease(ANN).await;
    let charge = own.take(ANN, 100).unwrap();
    let late = own.renew();
    let counts = [BOB, ANN].map(|key| {
        own.leases.forget(key);
        own.leases.count()
    });
    assert_eq!(counts, [1, 0]);
    own.make_busy(ANN);
    late.await;
    own.renew().await;
    assert!(!own.leases.give_back(ANN, &charge, 5));
    assert_eq!(own.drain(ANN), FIRST);
}

#[tokio::test]
async fn a_lease_that_is_in_the_way_is_given_up_after_the_call_under_way() {
    let own = Replica::by_hand();
    own.make_busy(ANN);
    let answer = own.renew();
    let is_in_the_way = |(key, cost)| own.leases.is_in_the_way(key, &own.tier.quota, cost);
    assert_eq!([(ANN, BURST), (ANN, 1), (BOB, BURST)].map(is_in_the_way), [true, false, false]);
    tokio::join!(biased; own.leases.give_up(ANN, &own.redis), answer);
    assert!(!is_in_the_way((ANN, BURST)) && own.take(ANN, 1).is_none());
}

#[tokio::test]
async fn only_a_lease_that_closes_with_tokens_outdates_a_refusal() {
    for (costs, is_closed, is_outdated) in
        [([1; 3], true, true), ([FIRST, 0, 0], true, false), ([1; 3], false, false)]
    {
        let own = Replica::by_hand();
        own.lease(ANN).await;
        costs.into_iter().for_each(|cost| _ = own.take(ANN, cost));
        own.time.advance(Duration::from_millis(100));
        let (quota, now, readings) = (own.tier.quota, own.now(), &own.leases.outbox.readings);
        let found = Reading::of_bucket(quota.room, 0);
        readings.put(ANN, CachedReading { quota, demand: None, found, asked: now, answered: now });
        match is_closed {
            true => own.leases.give_up(ANN, &own.redis).await,
            false => own.renew().await,
        }
        let refusal = readings.refusal(ANN, &quota, &Demand::new(&quota, 1).unwrap(), now);
        assert_eq!(refusal.is_none(), is_outdated, "{costs:?}, closed: {is_closed}");
    }
}

#[tokio::test]
async fn an_exit_gives_every_lease_back_after_the_call_under_way() {
    let own = Replica::by_hand();
    own.lease(ANN).await;
    own.make_busy(BOB);
    let answer = own.renew();
    own.leases.close_at_exit(&own.redis);
    answer.await;
    eventually("the exit is over", PATIENCE, || !own.has_task());
    assert_eq!([ANN, BOB].map(|key| own.drain(key)), [0, 0]);
}

#[test]
fn the_task_renews_a_low_lease_at_once_and_ends_with_the_last_quiet_one() {
    let own = Replica::new();
    for key in [ANN, BOB] {
        own.make_busy(key);
        eventually("the key is leased", PATIENCE, || own.take(key, 100).is_some());
        eventually("the lease has grown", PATIENCE, || own.take(key, 100).is_some());
        eventually("the task has ended", PATIENCE, || {
            own.time.advance(CHECK_EVERY);
            !own.has_task()
        });
        assert_eq!(own.leases.count(), 0);
    }
}

#[tokio::test]
async fn leases_are_dropped_when_their_store_is_gone() {
    let own = Replica::by_hand();
    own.make_busy(ANN);
    drop(own.redis);
    tokio::time::timeout(PATIENCE, own.leases.clone().renew_until_none()).await.unwrap();
    assert_eq!(own.leases.count(), 0);
}
