//! What the load generator tells a server process to be.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Our contender's configuration.
pub(super) const FILE: &str = r#"
    client.trusted_proxies = ["127.0.0.1"]

    overload.shed = true
    routes."/pay".priority = "high"

    backends.pool.concurrency = 8
    routes."/query" = { backend = "pool" }
"#;

pub(super) const BROWSE: &str = "/browse";
pub(super) const PAY: &str = "/pay";
pub(super) const QUERY: &str = "/query";
/// The connections behind `QUERY`. `FILE` gives its backend as many slots.
pub(super) const POOL: usize = 8;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Setup {
    pub(super) framework: Framework,
    pub(super) workers: usize,
    pub(super) work: Work,
    pub(super) contender: Contender,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Framework {
    Axum,
    Actix,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Contender {
    Unprotected,
    /// `ConcurrencyLimit` inside `LoadShed`, which only axum can use.
    Tower,
    Ours,
}

/// What the handler does.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Work {
    /// It sleeps for `wait`, and then uses `cpu` of its thread's time.
    Compute { wait: Duration, cpu: Duration },
    /// It queues for one of `POOL` connections, and sleeps on it for this long.
    Query(Duration),
}

impl Work {
    /// The path of a request of normal priority.
    pub(super) fn path(self) -> &'static str {
        match self {
            Self::Compute { .. } => BROWSE,
            Self::Query(_) => QUERY,
        }
    }
}

impl fmt::Display for Framework {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Axum => "axum",
            Self::Actix => "actix",
        })
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Unprotected => "no protection",
            Self::Tower => "tower",
            Self::Ours => "ours",
        })
    }
}
