//! Why Redis gave no answer.

use std::sync::Arc;

/// The kind of a [`StoreError`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StoreErrorKind {
    /// No connection could be made.
    Unreachable,
    /// The connection was lost during a call, which may or may not have run.
    Disconnected,
    /// No reply came within `timeout`; the call may or may not have run.
    Timeout,
    /// More calls were waiting than the queue holds.
    QueueFull,
    /// The user or password is wrong or missing.
    Authentication,
    /// The ACL user may not run a command or touch a key.
    Permission,
    /// The server is a replica.
    ReadOnly,
    /// The server is at `maxmemory`.
    OutOfMemory,
    /// The server is loading its data or running a long script.
    Busy,
    /// The server is a cluster but was not configured as one, or a slot is moving.
    Redirected,
    /// The server would lose count: it is a proxy that shards by key, or its scripts are not atomic or have no
    /// clock.
    Unsupported,
    /// Any other error, or a reply of the wrong shape.
    Protocol,
}

impl StoreErrorKind {
    /// The name used in metric labels, such as `out_of_memory`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Unreachable => "unreachable",
            Self::Disconnected => "disconnected",
            Self::Timeout => "timeout",
            Self::QueueFull => "queue_full",
            Self::Authentication => "authentication",
            Self::Permission => "permission",
            Self::ReadOnly => "read_only",
            Self::OutOfMemory => "out_of_memory",
            Self::Busy => "busy",
            Self::Redirected => "redirected",
            Self::Unsupported => "unsupported",
            Self::Protocol => "protocol",
        }
    }
}

/// A failure of the store. It never contains a password or a user's key.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct StoreError {
    kind: StoreErrorKind,
    message: Arc<str>,
    sent: bool,
}

impl StoreError {
    pub(crate) fn new(kind: StoreErrorKind, detail: impl std::fmt::Display) -> Self {
        let summary = match kind {
            StoreErrorKind::Unreachable => "cannot reach Redis",
            StoreErrorKind::Disconnected => "lost the connection to Redis",
            StoreErrorKind::Timeout => "Redis did not answer in time",
            StoreErrorKind::QueueFull => "too many calls are waiting for Redis",
            StoreErrorKind::Authentication => {
                "Redis authentication failed; check the user and password"
            }
            StoreErrorKind::Permission => "the Redis user lacks a permission; check its ACL",
            StoreErrorKind::ReadOnly => "Redis is a read-only replica",
            StoreErrorKind::OutOfMemory => "Redis is out of memory",
            StoreErrorKind::Busy => "Redis is not ready",
            StoreErrorKind::Redirected => {
                "Redis is a cluster and sent the call elsewhere; `cluster` must list its nodes"
            }
            StoreErrorKind::Unsupported => "the server is unfit for shared state",
            StoreErrorKind::Protocol => "Redis gave an unexpected reply",
        };
        Self { kind, message: format!("{summary}: {detail}").into(), sent: false }
    }

    pub(crate) fn after_sending(self) -> Self {
        Self { sent: true, ..self }
    }

    /// Whether the call reached Redis, and so may have taken effect.
    pub fn may_have_run(&self) -> bool {
        self.sent
    }

    /// What went wrong.
    pub fn kind(&self) -> StoreErrorKind {
        self.kind
    }
}
