//! The calls of the JSON API, for a request that has the token.

use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::change_request::{ChangeRequest, hits_everyone, new_change};
use super::changes::{Change, ChangeId, MAX_CHANGES};
use super::fleet::{Fleet, Scope};
use super::keys::LimitKeys;
use super::report::merged_top;
use super::state::State;
use super::views;
use crate::gate::control::named::reset_as_is;
use crate::gate::rules::steering::Action;
use crate::values::error::ConfigError;
use crate::values::store_error::StoreError;

/// How long a reset is stored: enough to reach every replica, while one that starts later does not repeat it.
const RESET_LIFETIME: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy)]
pub(super) enum Call {
    Status,
    Top,
    Changes,
    Change,
    Preview,
    Undo,
    Show,
    Reset,
}

/// Why a request was not carried out. `code` is for programs.
pub(super) struct Failure {
    pub(super) status: u16,
    pub(super) code: &'static str,
    pub(super) detail: String,
}

impl Failure {
    pub(super) fn new(status: u16, code: &'static str, detail: impl ToString) -> Self {
        Self { status, code, detail: detail.to_string() }
    }
}

impl From<ConfigError> for Failure {
    fn from(error: ConfigError) -> Self {
        Self::new(400, "invalid", error)
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self::new(503, "store_unavailable", error)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OneKey {
    limit: String,
    key: String,
    plan: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OneChange {
    id: ChangeId,
}

/// One console, as its own thread sees it.
pub(super) struct Api {
    pub(super) state: State,
    pub(super) fleet: Fleet,
}

impl Api {
    pub(super) async fn call(&self, call: Call, body: &[u8]) -> Result<Value, Failure> {
        let Self { state, fleet } = self;
        state.apply_changes()?;
        match call {
            Call::Status => {
                let (reports, scope) = fleet.look(state).await;
                Ok(scoped(views::status(state, &reports), &scope))
            }
            Call::Top => {
                let (reports, scope) = fleet.look(state).await;
                Ok(scoped(
                    json!({ "replicas": reports.len(), "limits": views::top(state, &reports) }),
                    &scope,
                ))
            }
            Call::Changes => {
                let scope = fleet.sync(state).await;
                Ok(scoped(json!({ "changes": views::changes(state) }), &scope))
            }
            Call::Change => self.change(read(body)?).await,
            Call::Preview => {
                let change = read::<ChangeRequest>(body)?.change(state)?;
                let (reports, scope) = fleet.look(state).await;
                let preview = json!({
                    "text": change.action.describe(),
                    "hits_everyone": hits_everyone(&change.action, state),
                    "would_refuse": views::would_refuse(state, &change, &reports),
                    "caveat": views::preview_caveat(state, &change.action),
                });
                Ok(scoped(preview, &scope))
            }
            Call::Undo => self.undo(read(body)?).await,
            Call::Show => self.show(read(body)?).await,
            Call::Reset => self.reset(read(body)?).await,
        }
    }

    async fn change(&self, request: ChangeRequest) -> Result<Value, Failure> {
        self.fleet.sync(&self.state).await;
        let change = request.change(&self.state)?;
        if let Some(how) = hits_everyone(&change.action, &self.state).filter(|_| !request.yes) {
            return Err(Failure::new(409, "needs_confirmation", how));
        }
        if self.state.changes().len() >= MAX_CHANGES {
            let fix = format_args!(
                "{MAX_CHANGES} changes are in force; undo some, or move them to the file"
            );
            return Err(Failure::new(409, "too_many_changes", fix));
        }
        let scope = self.make(&change).await?;
        Ok(scoped(views::change(&self.state, &change), &scope))
    }

    async fn make(&self, change: &Change) -> Result<Scope, Failure> {
        self.state.change_set.lock().add(change.clone());
        self.state
            .apply_changes()
            .inspect_err(|_| _ = self.state.change_set.lock().undo(change.id))?;
        Ok(self.fleet.sync(&self.state).await)
    }

    async fn undo(&self, OneChange { id }: OneChange) -> Result<Value, Failure> {
        let Self { state, fleet } = self;
        fleet.sync(state).await;
        let unknown = || {
            Failure::new(404, "unknown_change", format_args!("no change in force has the id {id}"))
        };
        let change = state.change_set.lock().undo(id).ok_or_else(unknown)?;
        state.apply_changes()?;
        Ok(scoped(json!({ "id": id, "text": change.action.describe() }), &fleet.sync(state).await))
    }

    async fn show(&self, OneKey { limit, key, plan }: OneKey) -> Result<Value, Failure> {
        let rules = self.state.rules();
        let keys = LimitKeys::named(&rules, &limit)?;
        let unseen = || {
            let fix = "this replica has not seen that key in the last minute, or it is very long; give its value";
            Failure::new(404, "unknown_key", fix)
        };
        let (key, named) = keys
            .find(&key)?
            .into_iter()
            .next()
            .zip(self.state.gate.limit(keys.limit.name()))
            .ok_or_else(unseen)?;
        let caveat = views::plan_caveat(&self.state, keys.limit.name(), plan.as_deref());
        let named = plan.iter().fold(named, |named, plan| named.plan(plan));
        let decision = named.peek_as_is(keys.limit, &key).await?;
        let mut view = json!(decision);
        view["name"] = (&**keys.limit.name()).into();
        (view["label"], view["handle"]) = (keys.label(&key).into(), json!(key.handle()));
        view["caveat"] = caveat.into();
        view["reason"] = decision.refusal().map(|own| own.reason().as_str()).into();
        let in_memory = Scope::Replica {
            note: "this limit counts in memory, so each replica has its own count".into(),
        };
        Ok(scoped(
            view,
            if keys.limit.store.keys.shared.is_some() { &Scope::Fleet } else { &in_memory },
        ))
    }

    async fn reset(&self, OneKey { limit, key, .. }: OneKey) -> Result<Value, Failure> {
        let rules = self.state.rules();
        let keys = LimitKeys::named(&rules, &limit)?;
        let (found, target) = (keys.find(&key)?, keys.target(&key)?);
        if found.is_empty() {
            let (reports, _) = self.fleet.look(&self.state).await;
            let top = merged_top(&reports, keys.limit.name());
            if !top.iter().any(|own| target.handles.contains(&own.handle)) {
                return Err(Failure::new(
                    404,
                    "unknown_key",
                    "no top key has that handle; give its value",
                ));
            }
        }
        for key in found {
            reset_as_is(keys.limit, key).await?;
        }
        // The other replicas have counts in memory, leases and remembered refusals of their own.
        let action = Action::Reset { limit: keys.limit.name().to_string(), key: target };
        let change = new_change(&self.state, action, String::new(), RESET_LIFETIME);
        let scope = self.make(&change).await?;
        Ok(scoped(json!({ "text": change.action.describe() }), &scope))
    }
}

fn read<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
    serde_json::from_slice(body).map_err(|error| Failure::new(400, "invalid", error))
}

fn scoped(mut view: Value, scope: &Scope) -> Value {
    if let (Value::Object(fields), Value::Object(scope)) = (&mut view, json!(scope)) {
        fields.extend(scope);
    }
    view
}
