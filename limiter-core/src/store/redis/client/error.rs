//! Classifies the errors of Redis.

use redis::{ErrorKind, RedisError};

pub(super) use crate::values::store_error::{StoreError, StoreErrorKind};

/// Whether a call did not run because its keys are in several slots. Some servers put `ERR` first.
pub(super) fn is_cross_slot(error: &RedisError) -> bool {
    [error.code(), error.detail()].into_iter().flatten().any(|text| text.contains("CROSSSLOT"))
}

pub(super) fn classify(error: RedisError) -> StoreError {
    StoreError::from_redis(&error)
}

impl StoreError {
    /// Redis 6.2 wraps a script's errors in a plain `ERR`, so the text is searched, not the code.
    pub(super) fn from_redis(error: &RedisError) -> Self {
        use StoreErrorKind as Kind;
        const SIGNS: [(&str, Kind); 16] = [
            ("MOVED", Kind::Redirected),
            ("ASK ", Kind::Redirected),
            ("TRYAGAIN", Kind::Redirected),
            ("CROSSSLOT", Kind::Redirected),
            ("NOAUTH", Kind::Authentication),
            ("WRONGPASS", Kind::Authentication),
            ("NOPERM", Kind::Permission),
            ("ACL failure", Kind::Permission),
            ("user executing the script", Kind::Permission),
            ("READONLY", Kind::ReadOnly),
            ("OOM", Kind::OutOfMemory),
            ("LOADING", Kind::Busy),
            ("BUSY", Kind::Busy),
            ("MASTERDOWN", Kind::Busy),
            ("CLUSTERDOWN", Kind::Busy),
            ("NOREPLICAS", Kind::Busy),
        ];
        let text = match error.code() {
            Some(code) => format!("{code} {}", error.detail().unwrap_or_default()),
            None => error.to_string(),
        };
        let kind = match error.kind() {
            ErrorKind::Io => Kind::Disconnected,
            ErrorKind::AuthenticationFailed => Kind::Authentication,
            _ => SIGNS.iter().find(|(sign, _)| text.contains(sign)).map_or(Kind::Protocol, |s| s.1),
        };
        // A server that does not know a command echoes its arguments, which may hold a password.
        let text = text.split(", with args").next().unwrap_or_default();
        Self::new(kind, text.chars().take(300).collect::<String>().replace(char::is_control, " "))
    }

    pub(crate) fn misshapen() -> Self {
        Self::new(StoreErrorKind::Protocol, "the script's reply has the wrong shape")
    }

    pub(super) fn is_full(&self) -> bool {
        self.kind() == StoreErrorKind::OutOfMemory
    }

    /// Whether a healthy server causes this now and then, so that once proves nothing.
    pub(super) fn is_transient(&self) -> bool {
        matches!(self.kind(), StoreErrorKind::Timeout | StoreErrorKind::Disconnected)
    }
}
