//! Logins that change while a service runs.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

/// A login that the hook of [`StoreConfig::credentials`](crate::StoreConfig::credentials) has obtained.
#[derive(Clone)]
#[must_use]
pub struct Credentials {
    pub(super) username: Option<String>,
    pub(super) password: String,
    pub(super) valid_for: Duration,
}

impl Credentials {
    /// A password or token for the store's `username`, or else for the URL's user.
    pub fn new(password: impl Into<String>) -> Self {
        Self { username: None, password: password.into(), valid_for: Duration::from_secs(120) }
    }

    /// The user, in place of the store's.
    pub fn username(self, username: impl Into<String>) -> Self {
        Self { username: Some(username.into()), ..self }
    }

    /// The time that the password has left. The hook is called again after half of it, but no sooner than
    /// after a second and no later than after an hour. Default 2 minutes.
    pub fn valid_for(self, valid_for: Duration) -> Self {
        Self { valid_for, ..self }
    }
}

/// The time left falls from one call of a hook to the next, and makes no other login.
impl PartialEq for Credentials {
    fn eq(&self, other: &Self) -> bool {
        (&self.username, &self.password) == (&other.username, &other.password)
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

pub(super) type HookError = Box<dyn Error + Send + Sync>;

/// The app's way to get credentials. It equals only its own clones.
#[derive(Clone)]
pub(crate) struct Hook(
    pub(super) Arc<dyn Fn() -> BoxFuture<'static, Result<Credentials, HookError>> + Send + Sync>,
);

impl PartialEq for Hook {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Hook {}

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hook>")
    }
}

// A store keeps no state that a hook's panic could break.
impl std::panic::UnwindSafe for Hook {}
impl std::panic::RefUnwindSafe for Hook {}
