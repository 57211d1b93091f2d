//! Fills a cache before traffic does.

use std::error::Error;
use std::hash::Hash;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::{StreamExt, stream};

use super::error::CacheError;
use super::handle::Cache;
use crate::limit::limiter::Limiter;
use crate::values::quota::Quota;

const AT_ONCE: usize = 16;
/// A key counts as failed after this many refusals in a row while no other key was loaded. One that only loses the
/// race for the budget to other keys goes on.
const RETRIES: usize = 32;

/// How far [`Cache::warm`] has come.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct WarmUp {
    /// Keys that are now cached, as a value or as not found.
    pub loaded: u64,
    /// Keys whose load failed or kept being refused.
    pub failed: u64,
}

impl<K, V> Cache<K, V>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    /// Gets each of `keys`, no faster than `pace` or the budget and up to 16 at once, and calls
    /// `progress` after each. Keys that are cached already are not loaded again.
    pub async fn warm<L, F, E>(
        &self,
        keys: impl IntoIterator<Item = K>,
        pace: Quota,
        loader: L,
        mut progress: impl FnMut(WarmUp),
    ) -> WarmUp
    where
        L: Fn(K) -> F + Clone + Send + 'static,
        F: Future<Output = Result<Option<V>, E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + Send + 'static,
    {
        let clock = &self.0.clock;
        let pace = &Limiter::single(pace, clock.clone());
        let loaded = &AtomicU64::new(0);
        let warm_one = move |key: K| {
            let loader = loader.clone();
            async move {
                while let Some(wait) = pace.wait((), 1, Duration::MAX).await.retry_after() {
                    clock.timer(clock.now() + wait).await;
                }
                let mut refusals = 0;
                while refusals < RETRIES {
                    let before = loaded.load(Relaxed);
                    match self.get_or_load(key.clone(), loader.clone()).await {
                        Err(CacheError::Refused(refusal)) => {
                            let Some(wait) = refusal.retry_after() else { return false };
                            // All keys in progress were told the same wait, so jitter separates
                            // them.
                            let pause = wait.mul_f64(1.0 + fastrand::f64() * AT_ONCE as f64);
                            clock.timer(clock.now() + pause).await;
                            refusals =
                                if loaded.load(Relaxed) == before { refusals + 1 } else { 0 };
                        }
                        result => return result.is_ok(),
                    }
                }
                false
            }
        };
        let (mut results, mut done) =
            (stream::iter(keys).map(warm_one).buffer_unordered(AT_ONCE), WarmUp::default());
        while let Some(is_loaded) = results.next().await {
            *if is_loaded { &mut done.loaded } else { &mut done.failed } += 1;
            loaded.store(done.loaded, Relaxed);
            progress(done);
        }
        done
    }
}
