//! Copies of good answers, to send when the handler cannot give one.
//!
//! A resource can have any number of copies, one for each user, query and spelling. To drop them all
//! at once, the cache also holds a marker for each resource, and a copy counts only while the markers
//! that it was stored under are there.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{OptionsBuilder, Weighter};

use super::storable::{MAX_COPY_BYTES, Parts, Resource, Storable, Unstorable, may_write};
use crate::config::{Audience, Stale};
use crate::gate::identity::{Once, RequestHead, RequestView};
use crate::values::error::ConfigError;
use crate::values::reply::Reply;
use crate::values::time::{Clock, Moment};

/// The copies under one key, which differ in the headers that `Vary` names.
const MAX_VARIANTS: usize = 8;
/// What an entry or a header weighs beyond its text, roughly.
const OVERHEAD: usize = 96;
/// Keys share this many records of removal, so that a flood of 404s takes bounded room. Sharing can
/// only make a copy go unkept.
const REMOVAL_STRIPES: usize = 4_096;

/// The keys of copies are compared whole, never by digest.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum CacheKey {
    Copies(Parts),
    Marker(Resource),
}

#[derive(Clone)]
enum Cached {
    /// Newest first.
    Copies(Vec<Arc<StaleCopy>>),
    /// The value of [`StaleCache::events`] when the marker was made.
    Marker(u64),
}

#[derive(Debug)]
struct StaleCopy {
    vary: Vec<String>,
    /// Its request's values of the `vary` headers.
    values: Parts,
    /// The hashes of the names of all its request's headers. A reload may make one a credential.
    request_headers: Vec<u64>,
    reply: Reply,
    /// When its request began.
    made: Moment,
    max_age: Duration,
    /// The value of [`StaleCache::events`] when the copy was stored.
    stored: u64,
}

#[derive(Clone)]
struct ByBytes;

impl Weighter<CacheKey, Cached> for ByBytes {
    fn weight(&self, key: &CacheKey, cached: &Cached) -> u64 {
        let (CacheKey::Copies(key), Cached::Copies(copies)) = (key, cached) else {
            return OVERHEAD as u64;
        };
        let weight = |copy: &Arc<StaleCopy>| {
            let headers = copy
                .reply
                .headers
                .iter()
                .map(|(name, line)| 2 * name.len() + line.len() + OVERHEAD);
            let request = copy.values.0.len() + size_of_val(&copy.request_headers[..]);
            headers.sum::<usize>() + request + copy.reply.body.len() + 3 * OVERHEAD
        };
        (key.0.len() + OVERHEAD + copies.iter().map(weight).sum::<usize>()) as u64
    }
}

/// A gate's copies. They outlast reloads.
pub(crate) struct StaleCache {
    cache: Cache<CacheKey, Cached, ByBytes, ahash::RandomState>,
    /// Numbers every store and every removal.
    events: AtomicU64,
    /// By stripe: the latest removal, so that an answer to an earlier request cannot bring a copy
    /// back. The lock is held while the cache is changed.
    removed: Mutex<Vec<u64>>,
    /// The bytes of bodies that are still being collected, which have a cap of the cache's size.
    collecting: AtomicU64,
    hasher: ahash::RandomState,
    clock: Clock,
}

impl StaleCache {
    pub(crate) fn new(max_bytes: u64, clock: Clock) -> Result<Self, ConfigError> {
        // With one shard the cap can change freely, and any copy under it has room.
        let items = (max_bytes >> 11).clamp(1_024, 1 << 20) as usize;
        let mut options = OptionsBuilder::new();
        options.shards(1).weight_capacity(max_bytes).estimated_items_capacity(items);
        let options = options.build().map_err(|error| ConfigError::new("responses", error))?;
        let cache =
            Cache::with_options(options, ByBytes, Default::default(), DefaultLifecycle::default());
        let (events, collecting, hasher) = Default::default();
        Ok(Self {
            cache,
            events,
            removed: vec![0; REMOVAL_STRIPES].into(),
            collecting,
            hasher,
            clock,
        })
    }

    pub(crate) fn set_max_bytes(&self, max_bytes: u64) {
        self.cache.set_capacity(max_bytes);
    }

    fn stripe(&self, key: &CacheKey) -> usize {
        self.hasher.hash_one(key) as usize % REMOVAL_STRIPES
    }

    fn remove(&self, key: &CacheKey) {
        let mut removed = self.removed.lock();
        removed[self.stripe(key)] = self.events.fetch_add(1, Relaxed) + 1;
        self.cache.remove(key);
    }

    /// Whether `copy` was stored under the `markers` that are there now.
    fn is_current(&self, copy: &StaleCopy, markers: &[CacheKey; 3]) -> bool {
        let made = |marker| self.cache.get(marker);
        markers
            .iter()
            .all(|marker| matches!(made(marker), Some(Cached::Marker(made)) if made <= copy.stored))
    }
}

/// The copies, as one version of the rules may use them.
pub(crate) struct StalePolicy {
    pub(crate) cache: Arc<StaleCache>,
    pub(crate) max_bytes: u64,
    /// The headers that count as credentials, in lower case.
    pub(crate) credentials: Vec<String>,
}

impl StalePolicy {
    /// The copy that may be sent in answer to `request`.
    pub(crate) fn find(&self, request: &dyn RequestView, stale: Stale) -> Option<Reply> {
        let own = &*self.cache;
        let key = CacheKey::Copies(Parts::key_of(request, stale.audience, &self.credentials)?);
        let Cached::Copies(copies) = own.cache.get(&key)? else { return None };
        let copy =
            copies.iter().find(|copy| copy.values == Parts::of_headers(request, &copy.vary))?;
        let was_sent = |name: &String| copy.request_headers.contains(&own.hasher.hash_one(name));
        let is_private =
            stale.audience == Audience::Public && self.credentials.iter().any(was_sent);
        let (age, markers) = (own.clock.now().since(copy.made), Resource::of(&own.hasher, request));
        let usable = age <= stale.max_age && age < copy.max_age && !is_private;
        (usable && own.is_current(copy, &markers.map(CacheKey::Marker)))
            .then(|| copy.reply.clone().with_header("age", age.as_secs().to_string()))
    }

    /// Follows a request that is about to reach its handler. `stale` is its route's setting.
    pub(crate) fn watch<'a>(
        &'a self,
        request: &'a RequestHead,
        stale: Option<Stale>,
    ) -> StaleWatch<'a> {
        let (made, began) = (self.cache.clock.now(), self.cache.events.load(Relaxed));
        let is_write = may_write(request.method()) && request.method() != "CONNECT";
        StaleWatch { policy: self, request, stale, made, began, is_write }
    }
}

/// Keeps the copies in step with the answer to one request. A write that is dropped without an answer
/// may have happened, and so drops its resource's copies.
pub(crate) struct StaleWatch<'a> {
    policy: &'a StalePolicy,
    request: &'a RequestHead,
    stale: Option<Stale>,
    made: Moment,
    /// The latest event when the request began.
    began: u64,
    is_write: bool,
}

impl StaleWatch<'_> {
    /// Drops the copies that the handler's answer outdates. If the answer can be kept, the result
    /// collects its body. `route` is the rule's pattern, and a `Once` for logging that copies are forbidden.
    pub(crate) fn answered<'h>(
        mut self,
        status: u16,
        headers: impl Iterator<Item = (&'h str, &'h [u8])>,
        route: Option<(&str, &Once)>,
    ) -> Option<Capture> {
        let (own, request) = (&self.policy.cache, self.request);
        let [folded, path, target] = Resource::of(&own.hasher, request).map(CacheKey::Marker);
        if std::mem::take(&mut self.is_write) {
            // RFC 9111 §4.4. Anyone can get a 404 for an odd spelling, so that reaches no other.
            match status {
                ..400 => own.remove(&folded),
                404 | 410 => own.remove(&target),
                _ => {}
            }
            let locations = headers.filter(|(name, _)| {
                status < 400 && matches!(*name, "location" | "content-location")
            });
            let named = locations.filter_map(|(_, line)| {
                Resource::named_by(&own.hasher, request, str::from_utf8(line).ok()?)
            });
            named.for_each(|resource| own.remove(&CacheKey::Marker(resource)));
            return None;
        }
        let audience = self.stale.filter(|_| matches!(request.method(), "GET" | "HEAD"))?.audience;
        if matches!(status, 301 | 308 | 404 | 410 | 451) {
            own.remove(&target);
        }
        let key = CacheKey::Copies(Parts::key_of(request, audience, &self.policy.credentials)?);
        if matches!(status, 401 | 403) {
            own.remove(&key);
        }
        let head = (status == 200 && request.method() == "GET")
            .then(|| Storable::new(audience, headers))?;
        if let Err(Unstorable::Forbidden(directive)) = &head {
            own.remove(&key);
            if let Some((route, _)) = route.filter(|(_, once)| once.is_first()) {
                tracing::warn!(
                    route,
                    directive,
                    "an answer's caching headers forbid a stale copy, so none is kept"
                );
            }
        }
        let Storable { reply, vary, length, max_age } = head.ok()?;
        let mut request_headers = Vec::new();
        request.headers(&mut |name, _| request_headers.push(own.hasher.hash_one(name)));
        let values = Parts::of_headers(request, &vary);
        let copy =
            StaleCopy { vary, values, request_headers, reply, made: self.made, max_age, stored: 0 };
        let body = Collected { owner: own.clone(), bytes: Vec::new(), counted: 0 };
        Some(Capture {
            key,
            markers: [folded, path, target],
            copy,
            began: self.began,
            body,
            length,
        })
    }
}

impl Drop for StaleWatch<'_> {
    fn drop(&mut self) {
        if self.is_write {
            let own = &self.policy.cache;
            own.remove(&CacheKey::Marker(Resource::of(&own.hasher, self.request)[0]));
        }
    }
}

/// An answer whose body is still on its way.
pub(crate) struct Capture {
    key: CacheKey,
    markers: [CacheKey; 3],
    copy: StaleCopy,
    began: u64,
    body: Collected,
    /// The declared `Content-Length`.
    length: Option<usize>,
}

struct Collected {
    owner: Arc<StaleCache>,
    bytes: Vec<u8>,
    /// Its part of [`StaleCache::collecting`].
    counted: u64,
}

impl Drop for Collected {
    fn drop(&mut self) {
        self.owner.collecting.fetch_sub(self.counted, Relaxed);
    }
}

impl Capture {
    /// False once the body is too large to keep.
    pub(crate) fn push(&mut self, chunk: &[u8]) -> bool {
        let (Collected { owner, bytes, counted }, size) = (&mut self.body, chunk.len() as u64);
        *counted += size;
        let all = owner.collecting.fetch_add(size, Relaxed) + size;
        let fits = bytes.len() + chunk.len() <= MAX_COPY_BYTES && all <= owner.cache.capacity();
        if fits {
            bytes.extend_from_slice(chunk);
        }
        fits
    }

    /// Stores the copy, now that its body has ended.
    pub(crate) fn keep(self) {
        let Self { key, markers, mut copy, began, mut body, length } = self;
        if length.is_some_and(|length| length != body.bytes.len()) {
            return;
        }
        copy.reply.body = std::mem::take(&mut body.bytes).into_boxed_slice().into();
        let own = &*body.owner;
        let removed = own.removed.lock();
        let mut copies = match own.cache.peek(&key) {
            Some(Cached::Copies(copies)) => copies,
            _ => Vec::new(),
        };
        let is_twin = |other: &StaleCopy| other.vary == copy.vary && other.values == copy.values;
        let is_outdated = copies.iter().any(|other| is_twin(other) && other.made > copy.made)
            || markers.iter().chain([&key]).any(|key| removed[own.stripe(key)] > began);
        if is_outdated {
            return;
        }
        // Under another `Vary`, an older copy would match requests that it no longer should.
        copies.retain(|other| other.vary == copy.vary && !is_twin(other));
        copies.truncate(MAX_VARIANTS - 1);
        copy.stored = own.events.fetch_add(1, Relaxed) + 1;
        for marker in markers {
            if own.cache.get(&marker).is_none() {
                own.cache.insert(marker, Cached::Marker(copy.stored));
            }
        }
        copies.insert(0, Arc::new(copy));
        own.cache.insert(key, Cached::Copies(copies));
    }
}
