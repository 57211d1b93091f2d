//! Random operations and faults on a fleet, checked against the bounds in `docs/cache.md`.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use limiter_core::{Backend, BackendConfig, Cache, Filter, FilterState, ManualClock, Redis};
use limiter_testkit::redis::cmd;
use limiter_testkit::{Fault, FaultProxy, RedisServer, eventually_async};
use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockWriteGuard, RwLock};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::deployment::{connect, store};
use crate::support::*;

const ROWS: usize = 4;
/// A key without a row, whose invalidation shows that a replica's connections work.
const SPARE: usize = ROWS;
const RECHECK: Duration = Duration::from_secs(5);
const STEPS: usize = 400;

/// Moves Redis's entries and markers `ARGV[1]` milliseconds toward their expiry.
const AGE: &str = "
for _, key in ipairs(redis.call('KEYS', '*:cache*}')) do
  if not key:find(':cache%-lo') then
    local left = redis.call('PTTL', key) - ARGV[1]
    if key:find(':cache:') then
      local fresh_until = struct.unpack('<I7', redis.call('GET', key) or '00000000', 2)
      redis.call('SETRANGE', key, 1, struct.pack('<I7', fresh_until - ARGV[1]))
    end
    redis.call('PEXPIRE', key, left)
  end
end";

/// One committed state of a row. Each value is written once.
struct Write {
    value: Option<u64>,
    by: usize,
    /// When Redis confirmed the change; `None` if it has not, or has lost it since.
    confirmed: Option<Duration>,
    is_waiting: bool,
}

/// A get whose answer is yet to be checked.
struct Get {
    task: JoinHandle<Got>,
    row: usize,
    /// The index of the oldest write that it may return.
    oldest: usize,
    context: String,
}

struct Replica {
    cache: Rows,
    filter: Filter,
    link: Option<(Redis, FaultProxy)>,
    /// `None` while it is cut off from Redis.
    connected_since: Option<Duration>,
}

struct World {
    dice: fastrand::Rng,
    server: Option<RedisServer>,
    /// By row, the name of its marker of a recent change.
    markers: Vec<String>,
    replicas: Vec<Replica>,
    time: ManualClock,
    now: Duration,
    db: Arc<Mutex<[Option<u64>; ROWS]>>,
    history: [Vec<Write>; ROWS],
    /// What rebuilds are given: the rows from before the adds that the filter has in its journal.
    old_list: Vec<u64>,
    /// Loads that have read their row end only while this is free.
    slow: Arc<RwLock<()>>,
    stall: Option<OwnedRwLockWriteGuard<()>>,
    gets: Vec<Get>,
    answered: usize,
}

impl World {
    async fn new(seed: u64, server: Option<RedisServer>) -> Self {
        let (time, mut replicas) = (ManualClock::new(), Vec::new());
        let stale_for = if seed % 4 == 3 { Duration::ZERO } else { HOUR };
        for _ in 0..if server.is_some() { 3 } else { 1 } {
            let backend = Backend::new("db", BackendConfig::new()).unwrap();
            let cache = Cache::builder("rows", 60 * SECOND).stale_for(stale_for);
            let mut cache = cache.clock(time.clock()).backend(backend).lease(ms(200));
            let (mut filter, mut link) = (Filter::cuckoo(100, 0.01), None);
            if let Some(server) = &server {
                let proxy = FaultProxy::start(server.addr());
                let redis = connect(store(proxy.url())).await;
                filter = Filter::shared_cuckoo(&redis, "ids", 100, 0.01);
                cache = cache.redis(&redis);
                link = Some((redis, proxy));
            }
            let filter = filter.unwrap().commit_window(HOUR).unwrap();
            let cache = cache.filter(filter.clone()).build().unwrap();
            replicas.push(Replica { cache, filter, link, connected_since: Some(Duration::ZERO) });
        }
        let mut markers = Vec::new();
        if let Some(server) = &server {
            for id in 0..=SPARE as u64 {
                replicas[0].cache.invalidate(&id).await.unwrap();
                markers.extend(server.query::<Vec<String>>("KEYS *:cache-changed:*"));
                server.run("FLUSHALL");
            }
        }
        let absent = || vec![Write { value: None, by: 0, confirmed: None, is_waiting: false }];
        Self {
            dice: fastrand::Rng::with_seed(seed),
            server,
            markers,
            replicas,
            time,
            now: Duration::ZERO,
            db: Arc::default(),
            history: std::array::from_fn(|_| absent()),
            old_list: Vec::new(),
            slow: Arc::default(),
            stall: None,
            gets: Vec::new(),
            answered: 0,
        }
    }

    async fn step(&mut self, context: String) {
        let (at, row) = (self.dice.usize(..self.replicas.len()), self.dice.usize(..ROWS));
        match self.dice.u8(..100) {
            0..50 => self.get(at, row, context).await,
            50..68 => self.write(at, row).await,
            68..80 => self.pass_time(),
            80..85 => drop(self.replicas[at].filter.rebuild(&self.old_list).await),
            85..87 if self.stall.is_none() => {
                self.stall = Some(self.slow.clone().write_owned().await);
            }
            85..90 => self.check_gets().await,
            _ if self.server.is_none() => {}
            90..93 => self.cut_off(at).await,
            93..97 => self.reconnect().await,
            97..99 => self.redis(&format!("DEL {}", self.markers[row].replace("-changed", ""))),
            _ => self.lose_everything().await,
        }
        // Most announcements are lost, which leaves the bound to the recheck.
        if self.dice.u8(..4) > 0 {
            self.redis("DEL shop:v1:cache-log:rows:{log}");
        }
    }

    fn redis(&self, command: &str) {
        self.server.iter().for_each(|server| server.run(command));
    }

    /// The index of the oldest write that a get at the replica may still return. This is the bound.
    fn oldest_allowed(&self, at: usize, row: usize) -> usize {
        let binds = |write: &Write| {
            let heard = write.confirmed.zip(self.replicas[at].connected_since);
            write.by == at || heard.is_some_and(|(a, b)| self.now >= a.max(b) + RECHECK)
        };
        self.history[row].iter().rposition(binds).unwrap_or(0)
    }

    async fn get(&mut self, at: usize, row: usize, context: String) {
        let (cache, db, slow) =
            (self.replicas[at].cache.clone(), self.db.clone(), self.slow.clone());
        let fails = self.dice.u8(..10) == 0;
        let load = async move |_| {
            let value = db.lock()[row];
            drop(slow.read().await);
            if fails { Err(io::Error::other("the database is down")) } else { Ok(value) }
        };
        let task = tokio::spawn(async move { cache.get_or_load(row as u64, load).await });
        self.gets.push(Get { task, row, oldest: self.oldest_allowed(at, row), context });
        if self.stall.is_some() {
            // This only gives the get a chance to reach its load.
            tokio::time::sleep(ms(1)).await;
        } else {
            self.check_gets().await;
        }
    }

    async fn check_gets(&mut self) {
        self.stall = None;
        for Get { task, row, oldest, context } in std::mem::take(&mut self.gets) {
            let Ok(got) = timeout(PATIENCE, task).await.unwrap().unwrap() else { continue };
            let allowed = Vec::from_iter(self.history[row][oldest..].iter().map(|w| w.value));
            assert!(allowed.contains(&got), "{context}: row {row} was {got:?}, not in {allowed:?}");
            self.answered += 1;
        }
    }

    /// Creates, updates or deletes the row, in the order that the manual gives.
    async fn write(&mut self, at: usize, row: usize) {
        let Replica { cache, filter, connected_since, .. } = &self.replicas[at];
        let (id, is_connected) = (row as u64, connected_since.is_some());
        let value = (self.dice.u8(..3) > 0).then_some(self.history[row].len() as u64);
        let set_to = value.filter(|_| self.dice.bool());
        let is_cancelled = self.dice.u8(..10) == 0;
        let is_new = value.is_some() && self.db.lock()[row].is_none();
        let set_adds_it = set_to.is_some() && is_connected && !is_cancelled;
        if is_new && !set_adds_it && filter.add(id).await.is_err() {
            return;
        }
        self.db.lock()[row] = value;
        if value.is_none() {
            drop(filter.remove(id).await);
        }
        self.watch_marker(row);
        let change = async {
            match set_to {
                Some(value) => cache.set(id, value).await,
                None => cache.invalidate(&id).await,
            }
        };
        drop(if is_cancelled { change.now_or_never() } else { Some(change.await) });
        self.history[row].push(Write { value, by: at, confirmed: None, is_waiting: true });
        if is_connected {
            self.await_confirmation(at, row).await;
        }
    }

    fn watch_marker(&self, row: usize) {
        self.markers.get(row).inspect(|name| self.redis(&format!("SET {name} old XX KEEPTTL")));
    }

    async fn await_marker(&self, row: usize) {
        let Some(server) = &self.server else { return };
        let marker = || server.query::<Option<String>>(&format!("GET {}", self.markers[row]));
        let renewed = async || marker().is_some_and(|marker| marker != "old");
        eventually_async("the change reaches Redis", PATIENCE, renewed).await;
    }

    async fn await_confirmation(&mut self, at: usize, row: usize) {
        let is_due = |write: &Write| write.by == at && write.is_waiting;
        if self.history[row].iter().any(is_due) {
            self.await_marker(row).await;
        }
        for write in self.history[row].iter_mut().filter(|write| is_due(write)) {
            (write.confirmed, write.is_waiting) = (Some(self.now), false);
        }
    }

    fn pass_time(&mut self) {
        let span = [1, 5, 6, 6, 61, 700, 4_000][self.dice.usize(..7)] * SECOND;
        self.now += span;
        self.time.advance(span);
        if let Some(server) = &self.server {
            let args = (AGE, 0, span.as_millis() as u64);
            cmd("EVAL").arg(args).exec(&mut server.connection()).unwrap();
        }
    }

    async fn cut_off(&mut self, at: usize) {
        self.check_gets().await;
        let fault = if self.dice.bool() { Fault::HangUp } else { Fault::CutBeforeReply };
        self.replicas[at].link.as_ref().unwrap().1.set(fault);
        self.replicas[at].connected_since = None;
    }

    async fn reconnect(&mut self) {
        let is_cut_off = |replica: &Replica| replica.connected_since.is_none();
        let Some(at) = self.replicas.iter().position(is_cut_off) else { return };
        let Replica { cache, filter, link, .. } = &self.replicas[at];
        let ((redis, proxy), spare) = (link.as_ref().unwrap(), SPARE as u64);
        assert!(cache.invalidate(&spare).await.is_err());
        // A reply that is still in the proxy must not confirm a change whose marker is overwritten here.
        proxy.set(Fault::HangUp);
        (0..=SPARE).for_each(|row| self.watch_marker(row));
        proxy.set(Fault::None);
        let works = async || {
            redis.ready().await.is_ok() && filter.state().await != FilterState::Unreachable
        };
        eventually_async("Redis is in use", PATIENCE, &works).await;
        self.await_marker(SPARE).await;
        eventually_async("Redis is still in use", PATIENCE, &works).await;
        for row in 0..ROWS {
            self.await_confirmation(at, row).await;
        }
        self.replicas[at].connected_since = Some(self.now);
    }

    async fn lose_everything(&mut self) {
        self.check_gets().await;
        self.redis("FLUSHALL");
        self.history.iter_mut().flatten().for_each(|write| write.confirmed = None);
        let rows = *self.db.lock();
        self.old_list = (0..ROWS as u64).filter(|id| rows[*id as usize].is_some()).collect();
    }
}

async fn run(seed: u64, server: Option<RedisServer>) {
    let mut world = World::new(seed, server).await;
    for step in 0..STEPS {
        world.step(format!("seed {seed}, step {step}")).await;
    }
    world.check_gets().await;
    assert!(world.answered > STEPS / 4, "seed {seed}: {} answers", world.answered);
}

#[tokio::test(start_paused = true)]
async fn no_answer_in_memory_is_older_than_the_last_change() {
    for seed in 0..50 {
        run(seed, None).await;
    }
}

#[tokio::test]
async fn no_answer_in_a_fleet_is_older_than_the_bound() {
    let runs = (0..8).map(|seed| run(seed, Some(RedisServer::start())));
    futures_util::future::join_all(runs).await;
}
