//! A console's own thread, which goes on however busy the app's runtimes are.

use std::io;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use futures_util::future::select;
use tokio::runtime::{Builder, Handle};
use tokio::time::{Instant, sleep, sleep_until};

use super::api::Api;
use super::fleet::SYNC_EVERY;

/// Starts the thread, which ends with `api`, and returns its runtime.
pub(super) fn start(api: &Arc<Api>) -> io::Result<Handle> {
    let (runtime, api) = (Builder::new_current_thread().enable_all().build()?, Arc::downgrade(api));
    let handle = runtime.handle().clone();
    let work = async move { _ = select(pin!(follow_changes(&api)), pin!(sample(&api))).await };
    std::thread::Builder::new()
        .name("limiter-console".into())
        .spawn(move || runtime.block_on(work))?;
    Ok(handle)
}

async fn follow_changes(api: &Weak<Api>) {
    while let Some(api) = api.upgrade() {
        let next = Instant::now() + SYNC_EVERY;
        if let Err(error) = api.state.apply_changes() {
            tracing::error!(%error, "cannot apply the console's changes");
        }
        api.fleet.sync(&api.state).await;
        drop(api);
        sleep_until(next).await;
    }
}

/// Samples at each whole second, so that the replicas' seconds line up.
async fn sample(api: &Weak<Api>) {
    loop {
        let past = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos();
        sleep(Duration::from_nanos((1_000_000_000 - past).into())).await;
        let Some(api) = api.upgrade() else { return };
        api.state.sample();
    }
}
