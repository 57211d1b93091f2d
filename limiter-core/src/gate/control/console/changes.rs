//! The changes that a replica knows of.
//!
//! Sets merge in any order to the same result: a change never alters, and an undo is remembered until its
//! change would have expired. So any replica can restore a Redis that has lost them, and none brings one back.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};

use crate::gate::rules::steering::Action;

/// No change is accepted while this many are in force.
pub(super) const MAX_CHANGES: usize = 256;
/// The most records that are kept. It is above [`MAX_CHANGES`], as undos count too and replicas accept changes
/// separately during an outage. Past it undos are dropped first, and then the changes that expire first.
const MAX_ENTRIES: usize = 2_048;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct ChangeId(pub(super) u64);

impl ChangeId {
    pub(super) fn random() -> Self {
        Self(RandomState::new().hash_one(0) >> 16)
    }
}

impl TryFrom<String> for ChangeId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(text.trim(), 16).map(Self).map_err(|_| "an id is 12 hex digits")
    }
}

impl From<ChangeId> for String {
    fn from(id: ChangeId) -> Self {
        id.to_string()
    }
}

impl fmt::Display for ChangeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}

/// Times are in milliseconds since 1970.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Change {
    pub(super) id: ChangeId,
    #[serde(flatten)]
    pub(super) action: Action,
    pub(super) reason: String,
    pub(super) made_ms: u64,
    pub(super) expires_ms: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
enum Record {
    InForce(Change),
    Undone { undone: ChangeId, expires_ms: u64 },
}

impl Record {
    fn id(&self) -> ChangeId {
        let (Self::InForce(Change { id, .. }) | Self::Undone { undone: id, .. }) = self;
        *id
    }

    fn expires_ms(&self) -> u64 {
        let (Self::InForce(Change { expires_ms, .. }) | Self::Undone { expires_ms, .. }) = self;
        *expires_ms
    }

    fn is_news_to(&self, known: Option<&Self>) -> bool {
        matches!((self, known), (_, None) | (Self::Undone { .. }, Some(Self::InForce(_))))
    }
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub(super) struct ChangeSet(BTreeMap<ChangeId, Record>);

impl ChangeSet {
    /// An entry that cannot be read, such as a later version's, is passed over.
    pub(super) fn from_json(json: &str) -> Self {
        let entries: Vec<serde_json::Value> = serde_json::from_str(json).unwrap_or_default();
        let entries = entries.into_iter().flat_map(serde_json::from_value::<Record>);
        Self(entries.map(|entry| (entry.id(), entry)).collect())
    }

    pub(super) fn to_json(&self) -> String {
        serde_json::to_string(&Vec::from_iter(self.0.values())).unwrap_or_default()
    }

    /// Oldest first.
    pub(super) fn changes(&self) -> Vec<Change> {
        let in_force = |entry: &Record| {
            if let Record::InForce(own) = entry { Some(own.clone()) } else { None }
        };
        let mut changes = Vec::from_iter(self.0.values().filter_map(in_force));
        changes.sort_by_key(|change| change.made_ms);
        changes
    }

    pub(super) fn add(&mut self, change: Change) {
        self.0.insert(change.id, Record::InForce(change));
    }

    /// Returns the change, if it was in force.
    pub(super) fn undo(&mut self, id: ChangeId) -> Option<Change> {
        let entry = self.0.get_mut(&id)?;
        match std::mem::replace(
            entry,
            Record::Undone { undone: id, expires_ms: entry.expires_ms() },
        ) {
            Record::InForce(change) => Some(change),
            Record::Undone { .. } => None,
        }
    }

    pub(super) fn has_news_for(&self, other: &Self) -> bool {
        self.0.iter().any(|(id, entry)| entry.is_news_to(other.0.get(id)))
    }

    pub(super) fn merge(&mut self, other: &Self) {
        for (id, entry) in &other.0 {
            if entry.is_news_to(self.0.get(id)) {
                self.0.insert(*id, entry.clone());
            }
        }
    }

    /// Drops what has expired, and what is past the bound.
    pub(super) fn prune(&mut self, now_ms: u64) {
        self.0.retain(|_, entry| entry.expires_ms() > now_ms);
        if self.0.len() > MAX_ENTRIES {
            let mut entries = Vec::from_iter(
                self.0
                    .iter()
                    .map(|(id, own)| (matches!(own, Record::InForce(_)), own.expires_ms(), *id)),
            );
            entries.sort_unstable();
            entries[..entries.len() - MAX_ENTRIES]
                .iter()
                .for_each(|(.., id)| _ = self.0.remove(id));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn set_of(steps: &[(u64, bool)]) -> ChangeSet {
        let mut set = ChangeSet::default();
        for &(id, is_undone) in steps {
            let action = Action::Shadow { limit: id.to_string() };
            set.add(Change {
                id: ChangeId(id),
                action,
                reason: String::new(),
                made_ms: id,
                expires_ms: 100 + id,
            });
            if is_undone {
                set.undo(ChangeId(id));
            }
        }
        set
    }

    proptest! {
        #![proptest_config(limiter_testkit::proptest_config(200))]
        #[test]
        fn two_sets_merge_to_one_in_which_no_undo_is_lost(a in vec((0..8u64, any::<bool>()), 0..8), b in vec((0..8u64, any::<bool>()), 0..8)) {
            let (one, other) = (set_of(&a), set_of(&b));
            let (mut forward, mut back) = (one.clone(), other.clone());
            forward.merge(&ChangeSet::from_json(&other.to_json()));
            back.merge(&one);
            prop_assert_eq!(&forward, &back);
            prop_assert!(!one.has_news_for(&forward) && !other.has_news_for(&forward));
            for change in forward.changes() {
                prop_assert!([&one, &other].iter().all(|own| !matches!(own.0.get(&change.id), Some(Record::Undone { .. }))), "{}", change.id);
            }
        }
    }

    #[test]
    fn the_stored_form_is_fixed_and_an_unknown_entry_spoils_no_other() {
        let json = r#"[{"id":"0000000000aa","action":"block","who":"user:ann","reason":"r","made_ms":1,"expires_ms":2},{"undone":"0000000000bb","expires_ms":3}]"#;
        let newer = json.replacen(
            '[',
            r#"[{"id":"cc","action":"teleport","reason":"","made_ms":1,"expires_ms":2},"#,
            1,
        );
        assert_eq!(ChangeSet::from_json(&newer).to_json(), json);
    }

    #[test]
    fn undos_make_way_before_changes_do() {
        let mut set = set_of(&Vec::from_iter((0..3_000).map(|id| (id, id >= 10))));
        set.prune(0);
        assert_eq!((set.0.len(), set.changes().len()), (MAX_ENTRIES, 10));
    }
}
