//! A console's changes and counts on this replica, and how they reach the gate's rules.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::changes::{Change, ChangeId, ChangeSet};
use super::keys::LimitKeys;
use super::report::{Replica, Report, top_keys};
use crate::algorithms::breaker::BreakerState;
use crate::config::Settings;
use crate::gate::control::handle::Gate;
use crate::gate::control::named::reset_as_is;
use crate::gate::rules::Rules;
use crate::gate::rules::steering::{Action, BypassFn, KeyTarget, Overlay, Totals, Traffic};
use crate::metrics::own::Exporter;
use crate::values::error::{ConfigError, require};
use crate::values::time::{Moment, millis};

/// The seconds of traffic that are kept for the charts.
pub(super) const HISTORY: usize = 120;

pub(super) struct State {
    pub(super) gate: Gate,
    /// Random hex digits, which tell this replica from all others.
    pub(super) replica_id: String,
    pub(super) exporter: Exporter,
    pub(super) change_set: Mutex<ChangeSet>,
    /// The changes that the rules in force were compiled with. Its lock is held while the next are compiled.
    applied: Mutex<Vec<Change>>,
    traffic: Arc<Traffic>,
    /// By the second since 1970, oldest first.
    history: Mutex<VecDeque<(u64, Totals)>>,
    started: Moment,
    /// The version of the rules that was last digested, and that digest.
    rules_digest: Mutex<Option<(u64, String)>>,
}

impl State {
    /// Makes `gate` count for a console.
    pub(super) fn attach(gate: &Gate, bypass: BypassFn) -> Result<Self, ConfigError> {
        let (exporter, traffic) = (Exporter::new(), Arc::<Traffic>::default());
        let overlay =
            Overlay { actions: Vec::new(), paths: Vec::new(), bypass, traffic: traffic.clone() };
        change_overlay(gate, |current| {
            require(current.is_none(), "", "this gate has a console already; clone that one")?;
            *current = Some(overlay);
            Ok(())
        })?;
        let (change_set, applied, history, rules_digest) = Default::default();
        let started = gate.0.rules.load().context.clock.now();
        Ok(Self {
            gate: gate.clone(),
            replica_id: ChangeId::random().to_string(),
            exporter,
            change_set,
            applied,
            traffic,
            history,
            started,
            rules_digest,
        })
    }

    pub(super) fn rules(&self) -> Arc<Rules> {
        self.gate.0.rules.load_full()
    }

    /// The settings in force, before any change.
    pub(super) fn settings(&self) -> Arc<Settings> {
        self.gate.0.sources.lock().settings.clone()
    }

    pub(super) fn now_ms(&self) -> u64 {
        let now = self.rules().context.clock.wall_time();
        millis(now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
    }

    /// Lets requests for these `paths` through the gate untouched.
    pub(super) fn exempt(&self, paths: Vec<String>) -> Result<(), ConfigError> {
        let is_known = |overlay: &Overlay| paths.iter().all(|path| overlay.paths.contains(path));
        if self.gate.0.sources.lock().overlay.as_ref().is_some_and(is_known) {
            return Ok(());
        }
        change_overlay(&self.gate, |overlay| {
            overlay.iter_mut().for_each(|overlay| overlay.paths.extend_from_slice(&paths));
            Ok(())
        })
    }

    /// The changes in force, oldest first. Resets are left out: they are stored only to reach other replicas.
    pub(super) fn changes(&self) -> Vec<Change> {
        let mut changes = self.change_set.lock().changes();
        changes.retain(|change| !matches!(change.action, Action::Reset { .. }));
        changes
    }

    /// Brings the rules into line with the known changes and the time, and logs each change that begins or
    /// ends. Resets are carried out on the runtime that calls this.
    pub(super) fn apply_changes(&self) -> Result<(), ConfigError> {
        let (mut applied, now_ms) = (self.applied.lock(), self.now_ms());
        let changes = {
            let mut change_set = self.change_set.lock();
            change_set.prune(now_ms);
            change_set.changes()
        };
        if changes == *applied {
            return Ok(());
        }
        let actions = changes.iter().filter(|own| !matches!(own.action, Action::Reset { .. }));
        let actions = Vec::from_iter(actions.map(|own| (own.id.0, own.action.clone())));
        change_overlay(&self.gate, |overlay| {
            overlay.iter_mut().for_each(|overlay| overlay.actions.clone_from(&actions));
            Ok(())
        })?;
        for Change { id, action, reason, expires_ms, .. } in
            changes.iter().filter(|own| !applied.contains(own))
        {
            let (change, seconds) =
                (action.describe_for_log(), (expires_ms - now_ms).div_ceil(1_000));
            tracing::warn!(%id, ?change, ?reason, seconds, "a change from the console applies");
            if let Action::Reset { limit, key } = action {
                tokio::spawn(reset(self.rules(), limit.clone(), key.clone()));
            }
        }
        for Change { id, action, expires_ms, .. } in
            applied.iter().filter(|own| !changes.contains(own))
        {
            if !matches!(action, Action::Reset { .. }) {
                let cause = if *expires_ms <= now_ms { "expired" } else { "undone" };
                tracing::warn!(%id, change = ?action.describe_for_log(), cause, "a change from the console has ended");
            }
        }
        *applied = changes;
        Ok(())
    }

    /// Records the traffic since the last call under the second that has just ended.
    pub(super) fn sample(&self) {
        // The timer may fire a little before or after the whole second.
        let second = self.now_ms().saturating_sub(500) / 1_000;
        let totals = self.traffic.take_totals();
        let mut history = self.history.lock();
        if history.len() == HISTORY {
            history.pop_front();
        }
        history.push_back((second, totals));
        self.age_top_keys();
        self.exporter.tidy();
    }

    /// Drops the top keys' counts that are over a minute old, and returns the seconds that the rest cover.
    fn age_top_keys(&self) -> u64 {
        self.traffic.advance_to(self.rules().context.clock.now().since(self.started).as_secs())
    }

    pub(super) fn report(&self) -> Report {
        let counted_for = self.age_top_keys();
        let (rules, snapshot) = (self.rules(), self.gate.snapshot());
        let tripped =
            snapshot.backends.into_iter().filter(|own| own.breaker != BreakerState::Closed);
        let host = gethostname::gethostname();
        let replica = Replica {
            name: format!("{}:{}", host.display(), std::process::id()),
            rules: self.digest_of_rules(rules.version),
            changes: self.changes().len(),
            lag_seconds: snapshot.overload.lag_seconds,
            shedding: snapshot.overload.shedding,
            tripped: tripped.map(|own| own.name).collect(),
        };
        let traffic = self
            .history
            .lock()
            .iter()
            .copied()
            .filter(|(_, own)| *own != Totals::default())
            .collect();
        Report { replica, traffic, counted_for, top: top_keys(&rules) }
    }

    fn digest_of_rules(&self, version: u64) -> String {
        let mut known = self.rules_digest.lock();
        known.take_if(|(own, _)| *own != version);
        let digest = || {
            let Settings { client, shed, limits, backends, routes, .. } = &*self.settings();
            let secrets = Vec::from_iter(limits.iter().map(|(_, limit)| limit.secrets()));
            let all = (client, shed, limits, secrets, backends, routes);
            (version, hex_digest(&format!("{all:?}"), 8))
        };
        known.get_or_insert_with(digest).1.clone()
    }
}

impl Drop for State {
    fn drop(&mut self) {
        drop(change_overlay(&self.gate, |overlay| {
            *overlay = None;
            Ok(())
        }));
    }
}

/// The first `digits` hex digits of the SHA-256 of `text`. `digits` is even.
pub(super) fn hex_digest(text: &str, digits: usize) -> String {
    Sha256::digest(text).iter().take(digits / 2).map(|byte| format!("{byte:02x}")).collect()
}

/// Changes the gate's overlay, and puts that in force. If either fails, it stays as it was.
fn change_overlay(
    gate: &Gate,
    change: impl FnOnce(&mut Option<Overlay>) -> Result<(), ConfigError>,
) -> Result<(), ConfigError> {
    let mut sources = gate.0.sources.lock();
    let (before, settings) = (sources.overlay.clone(), sources.settings.clone());
    let result = change(&mut sources.overlay)
        .and_then(|()| gate.0.put_in_force(&mut sources, settings, gate.0.rules.load().version));
    result.inspect_err(|_| sources.overlay = before)
}

/// Forgives `target` if it is among this replica's top keys. A handle does not give the key's value, and a
/// replica that has hardly seen the key has little to forgive.
async fn reset(rules: Arc<Rules>, limit: String, target: KeyTarget) {
    let Ok(keys) = LimitKeys::named(&rules, &limit) else { return };
    let seen = target.handles.iter().filter_map(|handle| keys.seen(*handle));
    for key in Vec::from_iter(seen.filter(|key| key.is_whole())) {
        if let Err(error) = reset_as_is(keys.limit, key).await {
            tracing::warn!(%error, "cannot reset a key for the console");
        }
    }
}
