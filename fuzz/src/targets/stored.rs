//! A damaged value in Redis begins no outage and hangs no call, and a reset or a rebuild mends it.
//!
//! An input's first byte picks a key, and its second how much longer or shorter the value becomes, or that it
//! becomes a list. The rest is XORed into the good value.

use std::cell::RefCell;
use std::time::Duration;

use axum::Router;
use limiter_testkit::redis::{Commands, Connection};
use limiter_testkit::{RedisServer, eventually};
use limiter_tower::{Cache, Config, Filter, FilterError, Gate, ManualClock, Redis};

use crate::support::{PATIENCE, Target, app, block_on, get, status, store};

pub(super) const TARGET: Target = Target {
    name: "stored",
    seeds: &[
        "0@",
        "1@\0\0\0\0\0\0\0@",
        "2H\x01",
        "3P\0\x01",
        "4!",
        "5@\0\0\0\0\0\0\x7f\x7f",
        "6@",
        "7A",
        "8@",
        "9@",
    ],
    check,
};

const LIMITS: [&str; 4] = ["bucket", "window", "calendar", "places"];
const RULES: &str = r#"
    limits.bucket.rate = "2000/day"
    limits.window = { algorithm = "sliding_window", rate = "9/day", ban.for = "1h" }
    limits.calendar = { algorithm = "calendar", rate = "9/year" }
    limits.places = { algorithm = "concurrency", in_flight = 9 }
    backends.db = { max_pause = "1ms", breaker = false }
    routes."*" = { limits = ["bucket", "window", "calendar", "places"] }
"#;

struct Rig {
    gate: Gate,
    time: ManualClock,
    app: Router,
    redis: Redis,
    filters: [Filter; 2],
    raw: Connection,
    /// Each key with a good value.
    samples: Vec<(String, Vec<u8>)>,
    server: RedisServer,
}

async fn load(id: u64) -> std::io::Result<Option<Vec<(String, u64)>>> {
    Ok(Some(vec![("ann".into(), id)]))
}

fn cache(redis: &Redis) -> Cache<u64, Vec<(String, u64)>> {
    Cache::builder("rows", Duration::from_secs(3_600))
        .redis(redis)
        .deadline(PATIENCE)
        .build()
        .unwrap()
}

impl Rig {
    fn new() -> Self {
        let (server, time) = (RedisServer::start(), ManualClock::new());
        let store = store(&server);
        let config = Config::from_toml(RULES).unwrap().store(store.clone());
        let gate = Gate::builder().config(config).clock(time.clock()).build().unwrap();
        let (app, redis, mut raw) = (app(&gate), Redis::new(store).unwrap(), server.connection());
        let filters = [
            ("bloom", Filter::shared_bloom as fn(_, _, _, _) -> _),
            ("cuckoo", Filter::shared_cuckoo),
        ];
        let filters = filters.map(|(name, new)| new(&redis, name, 10, 0.01).unwrap());
        let place = block_on(gate.limit("places").unwrap().acquire("10.0.0.1")).unwrap();
        assert_eq!(status(&app, get(b"/")), Some(200));
        block_on(cache(&redis).get_or_load(7, load)).unwrap();
        filters.iter().for_each(|filter| block_on(filter.rebuild(0..5_u64)).unwrap());

        let mut sample = |pattern: &str| {
            let mut found = None;
            eventually(pattern, PATIENCE, || {
                block_on(tokio::task::yield_now());
                found = raw.keys::<_, Vec<String>>(pattern).unwrap().pop();
                found.is_some()
            });
            found.map(|key| (key.clone(), raw.get::<_, Vec<u8>>(key).unwrap())).unwrap()
        };
        let patterns = LIMITS.map(|name| format!("shop:v1:{name}:{name}:*"));
        let others = ["shop:v1:cache:rows:*", "*:bloom:*:table", "*:cuckoo:*:table"];
        let mut samples =
            Vec::from_iter(patterns.iter().map(String::as_str).chain(others).map(&mut sample));
        drop(place);
        let like = |at: usize, from, to| (samples[at].0.replace(from, to), samples[at].1.clone());
        let [bans, mut leases] =
            [like(1, "window:window", "ban:window"), like(0, "bucket:bucket", "leases:bucket")];
        leases.1 = [1.0, 5.0, 9e15_f64].map(f64::to_le_bytes).concat();
        samples.extend([
            bans,
            leases,
            ("shop:v1:pause:db:{pause}".into(), b"9999999999999 250".into()),
        ]);
        Self { gate, time, app, redis, filters, raw, samples, server }
    }

    /// Stores a damaged value, and returns its key.
    fn plant(&mut self, pick: u8, resize: u8, patch: &[u8]) -> String {
        let (key, mut value) = self.samples[usize::from(pick) % self.samples.len()].clone();
        value.resize((value.len() + usize::from(resize)).saturating_sub(usize::from(b'@')), 0);
        value.iter_mut().zip(patch).for_each(|(byte, mask)| *byte ^= mask);
        let () = self.raw.del(&key).unwrap();
        let () = match resize {
            b'!' => self.raw.rpush(&key, value),
            _ => self.raw.set_ex(&key, value, 3_600),
        }
        .unwrap();
        key
    }

    fn check_limits(&self) {
        assert!(matches!(status(&self.app, get(b"/")), Some(200 | 429)));
        for limit in LIMITS.map(|name| self.gate.limit(name).unwrap()) {
            block_on(limit.peek("10.0.0.1")).unwrap();
            block_on(limit.reset("10.0.0.1")).unwrap();
        }
        assert_eq!(status(&self.app, get(b"/")), Some(200));
        self.time.advance(Duration::from_secs(1));
    }

    /// A backend reads the stored pause in the background, whenever it has a pause of its own to tell.
    fn check_pause(&self) {
        let db = self.gate.backend("db").unwrap();
        self.server.record_commands();
        // It makes one call at a time, and may have to send its script twice. So by the third call, it has taken in
        // a reply from after the damage.
        eventually("the pause is read", PATIENCE, || {
            db.pause(Duration::from_millis(1));
            assert!(self.gate.snapshot().store.unwrap().up, "the pause has begun an outage");
            self.server.recorded_scripts(":pause:db:").len() >= 3
        });
        assert!(db.paused_for() <= Some(Duration::from_millis(2)));
        self.time.advance(Duration::from_secs(1));
        assert!(matches!(status(&self.app, get(b"/")), Some(200 | 429)));
    }

    async fn check_cache(&self) {
        let cache = cache(&self.redis);
        cache.get_or_load(7, load).await.unwrap();
        cache.invalidate(&7).await.unwrap();
        let row = cache.get_or_load(7, load).await.unwrap();
        assert_eq!(row, load(7).await.unwrap());
    }

    async fn check_filters(&self) {
        for filter in &self.filters {
            filter.might_contain(7_u64).await;
            // A damaged cuckoo table may be full.
            assert!(!matches!(filter.add(7_u64).await, Err(FilterError::Store(_))));
            assert!(!matches!(filter.remove(8_u64).await, Err(FilterError::Store(_))));
            filter.rebuild(0..5_u64).await.unwrap();
            assert!(filter.might_contain(3_u64).await);
        }
    }
}

fn check(input: &[u8]) {
    // The end of the thread, or of the process, stops the server.
    thread_local!(static RIG: RefCell<Rig> = Rig::new().into());
    let [pick, resize, patch @ ..] = input else { return };
    RIG.with_borrow_mut(|rig| match rig.plant(*pick, *resize, patch) {
        key if key.contains(":cache:") => block_on(rig.check_cache()),
        key if key.contains(":filter:") => block_on(rig.check_filters()),
        key if key.contains(":pause:") => rig.check_pause(),
        _ => rig.check_limits(),
    });
}
