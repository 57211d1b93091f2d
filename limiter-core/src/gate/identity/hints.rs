//! Set-up mistakes that only traffic reveals. Each is logged once, with its fix.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

use super::request::RequestView;
use crate::metrics::{self, Counter, Labels};
use crate::values::error::ConfigError;
use crate::values::problem::NO_ADDRESS;
use crate::values::quota::Quota;

/// A flag that lets something, such as a warning, happen only once.
#[derive(Debug, Default)]
pub(crate) struct Once(AtomicBool);

impl Once {
    #[inline]
    fn is_done(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// Sets the flag, and returns whether this call was the first to do so.
    pub(crate) fn is_first(&self) -> bool {
        !self.is_done() && !self.0.swap(true, Relaxed)
    }
}

/// Mistakes in how a gate finds its clients.
#[derive(Debug)]
pub(crate) struct GateHints {
    no_address: Once,
    untrusted_header: Once,
    unreadable_entry: Once,
    unreadable_entries: Counter,
    /// How many admitted and how many refused requests have been searched for a forwarding header.
    searched: [AtomicU32; 2],
}

impl GateHints {
    pub(crate) fn new(labels: &Labels) -> Self {
        let (no_address, untrusted_header, unreadable_entry, searched) = Default::default();
        let unreadable_entries = metrics::UNREADABLE_ADDRESSES.with(labels);
        Self { no_address, untrusted_header, unreadable_entry, unreadable_entries, searched }
    }

    pub(super) fn no_address(&self) {
        if self.no_address.is_first() {
            tracing::error!("{NO_ADDRESS}");
        }
    }

    /// Takes note of an entry from a trusted proxy that is no address. The entry is not logged: a
    /// header that was named by mistake may hold anything.
    pub(super) fn unreadable_entry(&self, header: &str) {
        self.unreadable_entries.increment(1);
        if self.unreadable_entry.is_first() {
            tracing::warn!(
                header,
                "a trusted proxy sent an entry that is no address, so such requests share the \
                 proxy's limit; check that client.header names the header that the proxy sets"
            );
        }
    }

    /// Looks for a forwarding header that a gate which trusts no proxy is ignoring. That costs more
    /// than the decision, so only the first requests are searched, and the first refused ones, for
    /// which the mistake matters.
    #[inline(always)]
    pub(crate) fn search_headers(
        &self,
        request: &impl RequestView,
        configured: &str,
        refused: bool,
    ) {
        const FIRST: u32 = 1_000;
        if self.searched[usize::from(refused)].load(Relaxed) < FIRST {
            self.search_now(request, configured, refused);
        }
    }

    #[cold]
    fn search_now(&self, request: &dyn RequestView, configured: &str, refused: bool) {
        self.searched[usize::from(refused)].fetch_add(1, Relaxed);
        let mut names = ["x-forwarded-for", "forwarded", "x-real-ip", configured].into_iter();
        if let Some(header) = names.find(|name| request.header(name).is_some())
            && self.untrusted_header.is_first()
        {
            tracing::warn!(
                header,
                "a forwarding header is being ignored, so all clients of a proxy share its limit; \
                 if this service is behind one, list it in client.trusted_proxies"
            );
        }
    }
}

/// Mistakes in what one limit is told about users.
#[derive(Debug, Default)]
pub(crate) struct LimitHints {
    identity_checked: Once,
    anonymous: AtomicU32,
    /// A bit for the hash of each unknown plan that has been logged, which bounds the lines at 64.
    logged_plans: AtomicU64,
    unfit_quota: Once,
}

impl LimitHints {
    /// Takes note of a request to a limit that is keyed by `user`.
    pub(crate) fn saw_request(&self, limit: &str, has_identity: bool, refused: bool) {
        /// A few anonymous requests are ordinary.
        const SUSPICIOUS: u32 = 20;
        if self.identity_checked.is_done() {
            return;
        }
        let is_clear =
            has_identity || refused || self.anonymous.fetch_add(1, Relaxed) + 1 >= SUSPICIOUS;
        if is_clear && self.identity_checked.is_first() && !has_identity {
            tracing::warn!(
                limit,
                "a limit keyed by user has not seen an Identity, so it counts by address; have \
                 authentication put one in the request's extensions before the gate runs"
            );
        }
    }

    pub(crate) fn unfit_quota(&self, limit: &str, quota: &Quota, error: &ConfigError) {
        if self.unfit_quota.is_first() {
            tracing::warn!(limit, %quota, %error, "an Identity's quota does not suit its limit's algorithm, and is ignored");
        }
    }

    pub(crate) fn unknown_plan(&self, limit: &str, plan: &str) {
        let bit = 1 << (ahash::RandomState::with_seeds(1, 2, 3, 4).hash_one(plan) % 64);
        if self.logged_plans.load(Relaxed) & bit == 0
            && self.logged_plans.fetch_or(bit, Relaxed) & bit == 0
        {
            tracing::warn!(
                limit,
                plan = ?plan.chars().take(64).collect::<String>(),
                "a limit has no plan of this name, so its base quota applies; if that is not \
                 meant, add the plan or correct its name"
            );
        }
    }
}

/// Takes note that this worker thread built a gate of its own, with the rules `fingerprint`.
pub(crate) fn built_in_worker(fingerprint: u64) {
    struct Seen {
        fingerprint: u64,
        thread: ThreadId,
        logged: bool,
    }
    const MAX_REMEMBERED: usize = 256;
    static SEEN: Mutex<Vec<Seen>> = Mutex::new(Vec::new());

    let (mut seen, thread) = (SEEN.lock(), thread::current().id());
    match seen.iter().position(|first| first.fingerprint == fingerprint) {
        Some(index) if seen[index].thread != thread && !seen[index].logged => {
            seen[index].logged = true;
            tracing::warn!(
                "the same gate was built once per worker, which multiplies its limits; build it \
                 before HttpServer::new and move it into the closure"
            );
        }
        None if seen.len() < MAX_REMEMBERED => {
            seen.push(Seen { fingerprint, thread, logged: false })
        }
        _ => {}
    }
}
