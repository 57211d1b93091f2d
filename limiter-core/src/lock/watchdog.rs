//! Renews the leases of held locks. It runs in the background, as the guarded work may block its own runtime.

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::select;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::call::Token;

/// A lock gets a task only if it is still held after this long, which spares most a wake of another thread.
/// It is well under a third of the shortest lease.
const START_AFTER: Duration = Duration::from_millis(10);

/// The end of the safe part of a lease, or `None` once the lease is lost.
pub(super) type SafeUntil = watch::Receiver<Option<Instant>>;

/// The locks that were taken in the last [`START_AFTER`].
#[derive(Default, Clone)]
pub(super) struct Watchdog(Arc<Mutex<Vec<Held>>>);

impl fmt::Debug for Watchdog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watchdog").finish_non_exhaustive()
    }
}

struct Held {
    token: Token,
    lease: Duration,
    asked: Instant,
    safe_until: watch::Sender<Option<Instant>>,
}

impl Watchdog {
    /// Renews a lease that was `asked` for then, until the result is dropped or the lease is lost.
    pub(super) fn watch(&self, token: &Token, lease: Duration, asked: Instant) -> SafeUntil {
        let (safe_until, receiver) = watch::channel(Some(asked + safe_part(lease)));
        let mut new = self.0.lock();
        if new.is_empty() {
            token.redis.background().spawn(self.clone().start_soon());
        }
        new.push(Held { token: token.clone(), lease, asked, safe_until });
        receiver
    }

    async fn start_soon(self) {
        sleep(START_AFTER).await;
        let new = std::mem::take(&mut *self.0.lock());
        for held in new.into_iter().filter(|held| !held.safe_until.is_closed()) {
            tokio::spawn(renew(held));
        }
    }
}

/// The part of a lease that its holder relies on. The rest is a margin for timers and for clocks
/// that run at different rates, so that the holder hears of a loss before another takes the lock.
fn safe_part(lease: Duration) -> Duration {
    lease * 9 / 10
}

/// Renews the lease until the guard is dropped or the lease is lost, and keeps `safe_until`
/// current.
async fn renew(Held { token, lease, asked, safe_until }: Held) {
    let renewing = async {
        let mut pause = (lease / 3).saturating_sub(asked.elapsed());
        loop {
            let left =
                safe_until.borrow().map(|until| until.saturating_duration_since(Instant::now()));
            let renewal = async {
                sleep(pause).await;
                (Instant::now(), token.set_lease(lease).await)
            };
            pause = match timeout(left.unwrap_or_default(), renewal).await {
                Ok((asked, Ok(true))) => {
                    // A lease that was reported lost stays lost.
                    safe_until.send_modify(|until| {
                        *until =
                            until.filter(|u| Instant::now() < *u).map(|_| asked + safe_part(lease))
                    });
                    lease / 3
                }
                Ok((_, Err(_))) => lease / 20,
                Ok((_, Ok(false))) | Err(_) => {
                    return safe_until.send_modify(|until| *until = None);
                }
            };
        }
    };
    select(pin!(safe_until.closed()), pin!(renewing)).await;
}
