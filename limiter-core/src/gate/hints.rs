//! Set-up mistakes that only traffic reveals. Each is logged once, with its fix.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

use super::request::RequestView;

#[derive(Debug, Default)]
struct Once(AtomicBool);

impl Once {
    #[inline]
    fn is_done(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// True for one caller only.
    fn claim(&self) -> bool {
        !self.is_done() && !self.0.swap(true, Relaxed)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Hints {
    no_address: Once,
    untrusted_header: Once,
    /// Admitted requests, and refused ones.
    searched: [AtomicU32; 2],
}

impl Hints {
    pub(super) fn no_address(&self) {
        if self.no_address.claim() {
            tracing::error!("{}", super::reply::NO_ADDRESS);
        }
    }

    /// Looking costs more than the decision, so only the first requests are searched, and the first
    /// refused ones, for which the mistake matters.
    #[inline]
    pub(super) fn should_search_headers(&self, refused: bool) -> bool {
        const FIRST: u32 = 1_000;
        self.searched[usize::from(refused)].load(Relaxed) < FIRST
    }

    /// For a gate that trusts no proxy.
    pub(super) fn search_headers(
        &self,
        request: &dyn RequestView,
        configured: &str,
        refused: bool,
    ) {
        self.searched[usize::from(refused)].fetch_add(1, Relaxed);
        let mut names = ["x-forwarded-for", "forwarded", "x-real-ip", configured].into_iter();
        if let Some(header) = names.find(|name| request.header(name).is_some())
            && self.untrusted_header.claim()
        {
            tracing::warn!(
                header,
                "a forwarding header is being ignored, so all clients of a proxy share its limit; \
                 if this service is behind one, list it in client.trusted_proxies"
            );
        }
    }
}

/// Watches a limit keyed by `user`.
#[derive(Debug, Default)]
pub(super) struct IdentityHint {
    settled: Once,
    anonymous: AtomicU32,
}

impl IdentityHint {
    pub(super) fn saw(&self, limit: &str, has_identity: bool, refused: bool) {
        /// A few anonymous requests are ordinary.
        const SUSPICIOUS: u32 = 20;
        if self.settled.is_done() {
            return;
        }
        let settles =
            has_identity || refused || self.anonymous.fetch_add(1, Relaxed) + 1 >= SUSPICIOUS;
        if settles && self.settled.claim() && !has_identity {
            tracing::warn!(
                limit,
                "a limit keyed by user has not seen an Identity, so it counts by address; have \
                 authentication put one in the request's extensions before the gate runs"
            );
        }
    }
}

/// Takes note that this worker thread built a gate of its own, with the rules `fingerprint`.
pub(super) fn built_in_worker(fingerprint: u64) {
    struct Seen {
        fingerprint: u64,
        thread: ThreadId,
        logged: bool,
    }
    const MOST_REMEMBERED: usize = 256;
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
        None if seen.len() < MOST_REMEMBERED => {
            seen.push(Seen { fingerprint, thread, logged: false })
        }
        _ => {}
    }
}
