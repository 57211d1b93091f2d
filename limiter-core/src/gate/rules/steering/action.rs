//! What an operator can change. These types are stored in Redis as JSON.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::label::Handle;
use crate::values::error::{ConfigError, require};

const MAX_USER_BYTES: usize = 256;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub(crate) enum Action {
    Block {
        who: Who,
    },
    Allow {
        who: Who,
    },
    /// `rate` is also a number of requests in flight, `blocked` or `unlimited`.
    Quota {
        limit: String,
        rate: String,
        burst: Option<u64>,
        key: Option<KeyTarget>,
    },
    Shadow {
        limit: String,
    },
    Degrade {
        route: String,
    },
    Breaker {
        backend: String,
        state: BreakerHold,
    },
    /// It changes no rule: each replica forgives the key once.
    Reset {
        limit: String,
        key: KeyTarget,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BreakerHold {
    Open,
    Closed,
}

/// A key without its value, which may be a secret.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct KeyTarget {
    pub(crate) label: String,
    /// Text that is an address has two: as a value, and for the requests that lack the value.
    pub(crate) handles: Vec<Handle>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) enum Who {
    Network(IpNet),
    User(String),
}

impl FromStr for Who {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let text = text.trim();
        if let Some((_, id)) =
            text.split_once(':').filter(|(kind, _)| kind.eq_ignore_ascii_case("user"))
        {
            let id = id.trim();
            require(
                (1..=MAX_USER_BYTES).contains(&id.len()),
                "who",
                "a user's id must have 1 to 256 bytes",
            )?;
            return Ok(Self::User(id.to_owned()));
        }
        let address = || text.parse::<IpAddr>().map(|address| address.to_canonical().into());
        let fix =
            "must be an address, a network or a user, such as 192.0.2.7, 10.0.0.0/8 or user:ann";
        let network: IpNet =
            text.parse().or_else(|_| address()).map_err(|_| ConfigError::new("who", fix))?;
        Ok(Self::Network(network.trunc()))
    }
}

impl TryFrom<String> for Who {
    type Error = ConfigError;

    fn try_from(text: String) -> Result<Self, ConfigError> {
        text.parse()
    }
}

impl From<Who> for String {
    fn from(who: Who) -> Self {
        who.to_string()
    }
}

impl fmt::Display for Who {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Network(one) if one.prefix_len() == one.max_prefix_len() => one.addr().fmt(f),
            Self::Network(network) => network.fmt(f),
            Self::User(id) => write!(f, "user:{id}"),
        }
    }
}

impl Action {
    /// The action in words, for an operator. A key is given by its label.
    pub(crate) fn describe(&self) -> String {
        self.in_words(|key| key.label.clone())
    }

    /// The action in words, for a log. A key is given by its handle, as its label may name a user.
    pub(crate) fn describe_for_log(&self) -> String {
        self.in_words(|key| {
            key.handles.first().map_or_else(|| key.label.clone(), Handle::to_string)
        })
    }

    fn in_words(&self, named: fn(&KeyTarget) -> String) -> String {
        match self {
            Self::Block { who } => format!("block {who}"),
            Self::Allow { who } => format!("allow {who}"),
            Self::Quota { limit, rate, burst, key } => {
                let burst = burst.map(|burst| format!(", burst {burst}")).unwrap_or_default();
                let key =
                    key.as_ref().map(|key| format!(", for {}", named(key))).unwrap_or_default();
                format!("quota of {limit}: {rate}{burst}{key}")
            }
            Self::Shadow { limit } => format!("shadow {limit}"),
            Self::Degrade { route } => format!("degrade {route}"),
            Self::Breaker { backend, state: BreakerHold::Open } => {
                format!("hold the breaker of {backend} open")
            }
            Self::Breaker { backend, state: BreakerHold::Closed } => {
                format!("hold the breaker of {backend} closed")
            }
            Self::Reset { limit, key } => format!("reset {} in {limit}", named(key)),
        }
    }
}
