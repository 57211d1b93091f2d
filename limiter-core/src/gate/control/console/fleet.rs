//! Keeps a console in step with those of the other replicas, through Redis.

use std::time::Duration;

use serde::Serialize;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use super::changes::ChangeSet;
use super::exchange::{Exchange, ExchangeReply};
use super::link;
use super::report::Report;
use super::state::{State, hex_digest};
use crate::store::redis::Redis;

/// How often a replica asks for changes, which must reach it within a second.
pub(super) const SYNC_EVERY: Duration = Duration::from_millis(400);
/// While someone looks, a replica reports at every other sync.
const REPORT_EVERY: Duration = Duration::from_millis(700);
/// By this time after the first look, every replica has reported.
const REPORTS_TAKE: Duration = Duration::from_millis(650);
/// The most calls of one sync. A write fails if another replica's came first, and is then merged and retried.
const MAX_TRIES: usize = 8;
const MAX_REPLICAS: usize = 256;
/// The bytes at the start of the stored changes that are their version.
const VERSION_SIZE: usize = 16;

/// Whether an answer is about the fleet, or only about this replica and why.
#[derive(Debug, Clone, Serialize)]
#[serde(tag = "scope", rename_all = "snake_case")]
pub(super) enum Scope {
    Fleet,
    Replica { note: String },
}

#[derive(Default)]
pub(super) struct Fleet(Mutex<SyncState>);

/// What Redis had at the last exchange.
#[derive(Default)]
struct SyncState {
    version: Vec<u8>,
    change_set: ChangeSet,
    /// Since when someone has been looking.
    watched_since: Option<Instant>,
    reported: Option<Instant>,
    reporters: Vec<String>,
}

impl Fleet {
    /// Tells Redis of this replica's changes, and takes in the others'.
    pub(super) async fn sync(&self, state: &State) -> Scope {
        self.0.lock().await.sync(state, false).await.err().unwrap_or(Scope::Fleet)
    }

    /// The reports of all replicas, this one's first. The first look waits for them to come.
    pub(super) async fn look(&self, state: &State) -> (Vec<Report>, Scope) {
        let (others, scope) = match self.others(state).await {
            Ok(reports) => (reports, Scope::Fleet),
            Err(alone) => (Vec::new(), alone),
        };
        ([state.report()].into_iter().chain(others).collect(), scope)
    }

    async fn others(&self, state: &State) -> Result<Vec<Report>, Scope> {
        let mut synced = self.0.lock().await;
        let mut redis = synced.sync(state, true).await?;
        if let Some(complete) =
            synced.watched_since.map(|since| since + REPORTS_TAKE).filter(|at| Instant::now() < *at)
        {
            drop(synced);
            sleep_until(complete).await;
            synced = self.0.lock().await;
            redis = synced.sync(state, true).await?;
        }
        let ids = Vec::from_iter(synced.reporters.iter().take(MAX_REPLICAS).cloned());
        drop(synced);
        let reports = link::reports(&redis, &ids).await.map_err(replica_only)?;
        Ok(reports.iter().flat_map(|json| serde_json::from_slice(json)).collect())
    }
}

impl SyncState {
    async fn sync(&mut self, state: &State, is_looking: bool) -> Result<Redis, Scope> {
        let no_store = || Scope::Replica {
            note: "the gate has no store, so this concerns only this process".into(),
        };
        let redis = state.rules().redis.clone().ok_or_else(no_store)?;
        for _ in 0..MAX_TRIES {
            if self.exchange(state, &redis, is_looking).await? {
                return Ok(redis);
            }
        }
        Err(replica_only("other replicas kept writing first"))
    }

    /// Makes one call, and returns whether Redis then has all changes and a fresh enough report.
    async fn exchange(
        &mut self,
        state: &State,
        redis: &Redis,
        is_looking: bool,
    ) -> Result<bool, Scope> {
        let own = Some(&*state.change_set.lock())
            .filter(|own| own.has_news_for(&self.change_set))
            .cloned();
        let written = own.as_ref().map(|own| versioned(&own.to_json())).unwrap_or_default();
        let report = self
            .is_report_due()
            .then(|| serde_json::to_string(&state.report()).unwrap_or_default());
        let sent = Exchange {
            known_version: &self.version,
            changes: own.is_some().then_some(&written),
            is_looking,
            replica_id: &state.replica_id,
            report: report.as_deref(),
        };
        let reply = link::exchange(redis, sent).await;
        let ExchangeReply { changes: stored, is_watched, reporters } =
            reply.inspect_err(|_| self.watched_since = None).map_err(replica_only)?;

        let now = Instant::now();
        self.reported = report.map(|_| now).or(self.reported);
        self.watched_since =
            self.watched_since.filter(|_| is_watched).or((is_watched || is_looking).then_some(now));
        self.reporters = reporters;
        match (stored, own) {
            (Some(stored), _) => {
                let (version, json) = stored.split_at(VERSION_SIZE.min(stored.len()));
                self.version = version.to_owned();
                self.change_set = ChangeSet::from_json(&String::from_utf8_lossy(json));
                state.change_set.lock().merge(&self.change_set);
                state.apply_changes().map_err(replica_only)?;
            }
            (None, Some(own)) => {
                (self.version, self.change_set) = (written[..VERSION_SIZE].into(), own)
            }
            (None, None) => {}
        }
        Ok(!state.change_set.lock().has_news_for(&self.change_set) && !self.is_report_due())
    }

    fn is_report_due(&self) -> bool {
        self.watched_since.is_some()
            && self.reported.is_none_or(|last| last.elapsed() >= REPORT_EVERY)
    }
}

fn versioned(json: &str) -> String {
    hex_digest(json, VERSION_SIZE) + json
}

/// The scope of an answer for which Redis could not be used.
fn replica_only(cause: impl std::fmt::Display) -> Scope {
    Scope::Replica { note: format!("this concerns only this replica until Redis is back: {cause}") }
}
