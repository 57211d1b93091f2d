//! Keeps a password that changes up to date, for new connections and for open ones.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::error::{StoreError, StoreErrorKind};
use crate::store::redis::credentials::{Credentials, Hook, HookError};

/// The least time between two looks at the source, which is also how often a file is read.
pub(super) const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(3_600);
/// After failures in a row, the pause doubles up to this.
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(16);
const HOOK_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_PASSWORD_BYTES: u64 = 64 << 10;

#[derive(PartialEq)]
pub(crate) enum PasswordSource {
    File(PathBuf),
    Hook(Hook),
}

/// `None` until the source has first answered. A failure does not replace credentials, which may still work.
pub(super) type Latest = Option<Result<Credentials, StoreError>>;

pub(crate) struct Rotation {
    source: PasswordSource,
    latest: watch::Sender<Latest>,
    /// Tells that a server has rejected the latest credentials.
    rejected: Arc<Notify>,
    /// What a server has last accepted.
    pub(super) accepted: Mutex<Option<Credentials>>,
    /// The latest credentials whose rejection was logged.
    reported: Mutex<Option<Credentials>>,
}

impl PartialEq for Rotation {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

impl Rotation {
    pub(crate) fn new(source: PasswordSource) -> Arc<Self> {
        Arc::new(Self {
            source,
            latest: watch::Sender::new(None),
            rejected: Arc::default(),
            accepted: Mutex::default(),
            reported: Mutex::default(),
        })
    }

    /// The credentials for a new connection, and the changes that follow. A file is read now. A hook is
    /// not called, as it may be slow and each of a store's many dials would call it.
    pub(super) async fn for_dial(
        &self,
    ) -> Result<(Credentials, watch::Receiver<Latest>), StoreError> {
        if matches!(self.source, PasswordSource::File(_)) {
            drop(self.refresh().await);
        }
        let mut changes = self.latest.subscribe();
        let latest = changes.wait_for(Option::is_some).await.ok().and_then(|own| own.clone());
        Ok((latest.unwrap_or_else(|| Err(unavailable("its task has ended")))?, changes))
    }

    pub(super) fn has_answered(&self) -> bool {
        self.latest.borrow().is_some()
    }

    pub(super) fn note_rejection(&self, credentials: &Credentials) {
        let has_older = self.accepted.lock().as_ref().is_some_and(|own| own != credentials);
        if has_older
            && self.reported.lock().replace(credentials.clone()).as_ref() != Some(credentials)
        {
            tracing::warn!(
                "Redis rejects the new password; the one before it stays in use while that works"
            );
        }
        self.rejected.notify_one();
    }

    /// Asks the source before the credentials expire, and early when they are rejected. It ends with the
    /// last connection of its store.
    pub(crate) async fn keep_fresh(rotation: Weak<Self>) {
        let (mut least, mut was_failing) = (MIN_PAUSE, false);
        while let Some(own) = rotation.upgrade() {
            let (fetched, rejected) = (own.refresh().await, own.rejected.clone());
            drop(own);
            if let (Err(error), false) = (&fetched, was_failing) {
                tracing::warn!(%error, "cannot renew the Redis password");
            }
            was_failing = fetched.is_err();
            let due =
                fetched.map_or(least, |valid_for| (valid_for / 2).clamp(MIN_PAUSE, MAX_PAUSE));
            sleep(least.min(due)).await;
            let is_early = timeout(due.saturating_sub(least), rejected.notified()).await.is_ok();
            least =
                if was_failing || is_early { MAX_RETRY_PAUSE.min(2 * least) } else { MIN_PAUSE };
        }
    }

    /// Asks the source, and returns how long its answer is valid.
    async fn refresh(&self) -> Result<Duration, StoreError> {
        let fetched = self.fetch().await.map_err(unavailable);
        self.latest.send_if_modified(|latest| {
            let keeps_old = matches!((&*latest, &fetched), (Some(Ok(_)), Err(_)));
            !keeps_old && latest.replace(fetched.clone()).as_ref() != Some(&fetched)
        });
        fetched.map(|credentials| credentials.valid_for)
    }

    async fn fetch(&self) -> Result<Credentials, HookError> {
        match &self.source {
            PasswordSource::File(path) => {
                let path = path.clone();
                let password = spawn_blocking(move || read_password(&path)).await?;
                let password = password.map_err(|error| format!("`password_file`: {error}"))?;
                Ok(Credentials::new(password).valid_for(MIN_PAUSE))
            }
            PasswordSource::Hook(hook) => {
                // The hook gets a thread of its own, so that one which blocks or panics holds up no lease or
                // lock. A panic's text is left out of the error, as it may hold a secret.
                let (hook, late) = (hook.0.clone(), |_| {
                    format!("the credentials hook took over {HOOK_TIMEOUT:?}")
                });
                let call = spawn_blocking(move || {
                    Handle::current().block_on(timeout(HOOK_TIMEOUT, hook()))
                });
                let answer = timeout(HOOK_TIMEOUT, call).await.map_err(late)?;
                answer.map_err(|_| "the credentials hook has panicked")?.map_err(late)?
            }
        }
    }
}

pub(super) fn unavailable(cause: impl std::fmt::Display) -> StoreError {
    StoreError::new(
        StoreErrorKind::Authentication,
        format_args!("cannot get the password: {cause}"),
    )
}

/// What editors and `echo` put around a password is no part of it.
pub(crate) fn read_password(path: &Path) -> io::Result<String> {
    let text = io::read_to_string(File::open(path)?.take(MAX_PASSWORD_BYTES + 1))?;
    match text.trim_start_matches('\u{feff}').trim() {
        _ if text.len() as u64 > MAX_PASSWORD_BYTES => Err(io::Error::other("it is over 64 KiB")),
        "" => Err(io::Error::other("it is empty")),
        several if several.contains(['\r', '\n']) => Err(io::Error::other("it has several lines")),
        password => Ok(password.to_owned()),
    }
}
