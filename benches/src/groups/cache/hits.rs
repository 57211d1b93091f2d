//! A hit in memory. A key's value is its place among the keys, and no loader can supply it.

use std::hash::Hash;
use std::io;

use limiter_core::{Cache, CacheError};

use super::FRESH_FOR;
use crate::keys::{Cursor, Keys};
use crate::row::{OURS, Score};
use crate::timing::{self, Contender};

/// Our default.
const CAPACITY: u64 = 100_000;

pub(super) trait Key: Clone + Eq + Hash + ToString + Send + Sync + 'static {
    /// Our cheapest way to ask for a key of this type.
    fn get_from(&self, cache: &Cache<Self, u64>) -> impl Future<Output = Found>;
}

type Found = Result<Option<u64>, CacheError>;

impl Key for u64 {
    #[inline]
    fn get_from(&self, cache: &Cache<Self, u64>) -> impl Future<Output = Found> {
        cache.get_or_load(*self, async |_| io::Result::Ok(None))
    }
}

impl Key for String {
    #[inline]
    fn get_from(&self, cache: &Cache<Self, u64>) -> impl Future<Output = Found> {
        cache.get_or_load_ref(self.as_str(), async |_| io::Result::Ok(None))
    }
}

pub(super) fn measure<K: Key>(keys: &[K], threads: usize) -> Vec<Score> {
    let entries: Keys<(K, u64)> = keys.iter().cloned().zip(0..).collect();
    // amalgam-cache takes only text, which is made before the timing starts.
    let texts: Keys<(String, u64)> = keys.iter().map(K::to_string).zip(0..).collect();

    let runtime = timing::runtime();
    let _entered = runtime.enter();
    let ours = Cache::builder("bench", FRESH_FOR).build().expect("the defaults are valid");
    let amalgam = amalgam::Cache::<u64>::builder()
        .default_options(amalgam::EntryOptions::new(FRESH_FOR))
        .try_build()
        .expect("the defaults are valid");
    let moka = moka::future::Cache::builder()
        .max_capacity(CAPACITY)
        .time_to_live(FRESH_FOR)
        .build_with_hasher(ahash::RandomState::new());
    runtime.block_on(async {
        let mut shuffled = entries.to_vec();
        fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
        for (key, value) in shuffled {
            ours.set(key.clone(), value).await.expect("memory takes it");
            amalgam.set(key.to_string(), value).await.expect("memory takes it");
            moka.insert(key, value).await;
        }
        moka.run_pending_tasks().await;
    });

    let reader = amalgam.clone();
    timing::whole(vec![
        contender(OURS, &entries, threads, async move |key: &K| key.get_from(&ours).await.ok()?),
        contender("amalgam-cache, get_or_set", &texts, threads, async move |key: &String| {
            amalgam.get_or_set(key, |_| async { Err(io::Error::other("a miss")) }).await.ok()
        }),
        contender("amalgam-cache, try_get", &texts, threads, async move |key: &String| {
            reader.try_get(key).await.ok()?
        }),
        contender("moka", &entries, threads, async move |key: &K| moka.get(key).await),
    ])
}

/// All threads go round all keys, from starts that are far apart.
fn contender<K: Send + Sync + 'static>(
    name: &'static str,
    entries: &Keys<(K, u64)>,
    threads: usize,
    get: impl AsyncFn(&K) -> Option<u64> + Clone + Send + 'static,
) -> Contender {
    let call = |thread| {
        let mut entries = Cursor::new(entries.clone(), entries.len() * thread / threads);
        let get = get.clone();
        async move || {
            let (key, value) = entries.advance();
            get(key).await == Some(*value)
        }
    };
    Contender::awaiting(name, (0..threads).map(call))
}
