//! The statuses that a limit's `charge_on` lists.

use std::fmt;
use std::sync::Arc;

use crate::config::Statuses;
use crate::values::error::{ConfigError, require};

/// Statuses and classes of them. A clone shares the list.
#[derive(Clone)]
pub(crate) struct StatusSet(Arc<[Statuses]>);

impl StatusSet {
    pub(super) fn new(listed: &[Statuses]) -> Result<Self, ConfigError> {
        let exists =
            |entry: &Statuses| matches!(entry, Statuses::One(100..600) | Statuses::Class(1..6));
        let fix =
            r#"must list statuses from 100 to 599, such as [401, 403], or classes such as "4xx""#;
        require(!listed.is_empty() && listed.iter().all(exists), "charge_on", fix)?;
        Ok(Self(listed.into()))
    }

    #[inline]
    pub(crate) fn contains(&self, status: u16) -> bool {
        self.0.iter().any(|entry| match *entry {
            Statuses::One(one) => one == u64::from(status),
            Statuses::Class(class) => u16::from(class) == status / 100,
        })
    }
}

impl fmt::Display for StatusSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.0.iter().map(|entry| match entry {
            Statuses::One(status) => status.to_string(),
            Statuses::Class(class) => format!("{class}xx"),
        });
        write!(f, "[{}]", entries.collect::<Vec<_>>().join(", "))
    }
}
