//! Copies of good answers, to send when the handler cannot give one.
//!
//! A copy skips the handler and every check in it, so who may see it is part of its key. Keys are
//! compared whole, never by digest.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{OptionsBuilder, Weighter};

use super::reply::Reply;
use super::request::RequestView;
use crate::values::error::{ConfigError, require};
use crate::values::time::{Clock, Moment};

const LARGEST_COPY: usize = 1 << 20;
/// Copies per address, which differ in the headers that `Vary` names.
const MOST_VARIANTS: usize = 8;
/// What a copy or a header weighs beyond its text, roughly.
const OVERHEAD: usize = 96;
/// Keys share this many records of removal, so that a flood of 404s takes bounded room. Sharing can
/// only make a copy go unkept.
const REMOVAL_STRIPES: usize = 4_096;
const CREDENTIALS: [&str; 4] = ["authorization", "proxy-authorization", "cookie", "x-api-key"];
/// Headers about one connection, one moment or one client's quota.
const NOT_REPLAYED: [&str; 16] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
    "content-length",
    "date",
    "age",
    "expires",
    "retry-after",
    "x-ratelimit-limit",
    "x-ratelimit-remaining",
    "x-ratelimit-reset",
    "ratelimit",
    "ratelimit-policy",
];

/// Who may be sent a stale copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// Anyone without credentials. Requests with credentials neither leave nor get a copy.
    Public,
    /// The [`Identity`](crate::Identity) that it was made for.
    User,
}

/// A route's `stale` setting.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stale {
    pub(crate) max_age: Duration,
    pub(crate) audience: Audience,
}

/// The audience, host, path and query, each with its length.
#[derive(Debug, Default, Clone, PartialEq, Eq, Hash)]
struct Key(Vec<u8>);

impl Key {
    fn push(&mut self, part: Option<&[u8]>) {
        self.0.extend(part.map_or(usize::MAX, <[u8]>::len).to_le_bytes());
        self.0.extend(part.unwrap_or_default());
    }

    fn push_header(&mut self, request: &dyn RequestView, name: &str) {
        request.header_lines(name, &mut |line| self.push(Some(line)));
        self.push(None);
    }

    fn of_headers(request: &dyn RequestView, names: &[String]) -> Self {
        let mut key = Self::default();
        names.iter().for_each(|name| key.push_header(request, name));
        key
    }
}

#[derive(Debug)]
struct Variant {
    vary: Vec<String>,
    /// The request's values of those headers.
    values: Key,
    reply: Reply,
    /// When its request began.
    made: Moment,
}

impl Variant {
    fn weight(&self) -> usize {
        let headers =
            self.reply.headers.iter().map(|(name, line)| 2 * name.len() + line.len() + OVERHEAD);
        headers.sum::<usize>() + self.values.0.len() + self.reply.body.len() + 2 * OVERHEAD
    }
}

/// Newest first.
type Entry = Vec<Arc<Variant>>;

/// When a request began.
#[derive(Debug, Clone, Copy)]
pub(super) struct Began {
    at: Moment,
    /// The number of removals until then.
    removals: u64,
}

#[derive(Clone)]
struct ByBytes;

impl Weighter<Key, Entry> for ByBytes {
    fn weight(&self, key: &Key, entry: &Entry) -> u64 {
        (key.0.len() + OVERHEAD + entry.iter().map(|v| v.weight()).sum::<usize>()) as u64
    }
}

pub(super) struct Copies {
    cache: Cache<Key, Entry, ByBytes, ahash::RandomState>,
    /// By stripe: the number of the latest removal, so that an answer to an earlier request cannot
    /// bring the copy back. Held while an entry is changed.
    removed: Mutex<Vec<u64>>,
    removals: AtomicU64,
    max_bytes: u64,
    /// The bytes of bodies that are still being collected, which have a cap of the same size.
    collecting: AtomicU64,
    hasher: ahash::RandomState,
    /// Headers that make a request someone's, in lower case.
    credentials: Vec<String>,
    clock: Clock,
}

impl Copies {
    pub(super) fn new(
        max_bytes: u64,
        credentials: Vec<String>,
        clock: Clock,
    ) -> Result<Self, ConfigError> {
        let field = "responses.stale_max_bytes";
        require((1 << 10..=1 << 40).contains(&max_bytes), field, "must be from 1,024 to 2^40")?;
        // Each shard takes an equal part of the cap, and must have room for the largest copies.
        let shards = 1 << (max_bytes >> 24).clamp(1, 16).ilog2();
        let items = (max_bytes >> 12).clamp(1_024, 1 << 20) as usize;
        let mut options = OptionsBuilder::new();
        options.shards(shards).weight_capacity(max_bytes).estimated_items_capacity(items);
        let options = options.build().map_err(|error| ConfigError::new(field, error))?;
        let cache =
            Cache::with_options(options, ByBytes, Default::default(), DefaultLifecycle::default());
        let (removed, (removals, collecting, hasher)) =
            (vec![0; REMOVAL_STRIPES].into(), Default::default());
        Ok(Self { cache, max_bytes, removed, removals, collecting, hasher, credentials, clock })
    }

    /// Whether the copies can outlive a reload to these settings.
    pub(super) fn suits(&self, max_bytes: u64, credentials: &[String]) -> bool {
        self.max_bytes == max_bytes && self.credentials == credentials
    }

    pub(super) fn begin(&self) -> Began {
        Began { at: self.clock.now(), removals: self.removals.load(Relaxed) }
    }

    fn stripe(&self, key: &Key) -> usize {
        self.hasher.hash_one(key) as usize % REMOVAL_STRIPES
    }

    /// `None` if the request may neither leave nor get a copy.
    fn key(&self, request: &dyn RequestView, audience: Audience) -> Option<Key> {
        let (identity, mut key) = (request.identity(), Key::default());
        // The answer may depend on a body, which is not in the key.
        let has_body = request.header("transfer-encoding").is_some()
            || request.header("content-length").is_some_and(|length| length != "0");
        if has_body || !matches!(request.method(), "GET" | "HEAD") {
            return None;
        }
        match (audience, &identity) {
            (Audience::User, Some(identity)) if !identity.user().is_empty() => {
                key.push(Some(identity.user().as_bytes()));
                key.push(identity.plan().map(str::as_bytes));
            }
            (Audience::Public, None) => {
                let mut private = false;
                request.headers(&mut |name, _| {
                    private |= CREDENTIALS.contains(&name)
                        || self.credentials.iter().any(|own| own == name);
                });
                (!private).then(|| key.push(None))?;
            }
            _ => return None,
        }
        key.push(request.authority().map(str::as_bytes));
        // Frameworks take the host from any of these.
        ["host", "x-forwarded-host"].into_iter().for_each(|name| key.push_header(request, name));
        request.header_lines("forwarded", &mut |line| {
            let pairs = line.split(|byte| b",;".contains(byte)).map(<[u8]>::trim_ascii);
            let is_host = |pair: &&[u8]| {
                pair.get(..5).is_some_and(|name| name.eq_ignore_ascii_case(b"host="))
            };
            pairs.filter(is_host).for_each(|pair| key.push(Some(pair)));
        });
        key.push(None);
        key.push(Some(request.path().as_bytes()));
        key.push(request.query().map(str::as_bytes));
        Some(key)
    }

    pub(super) fn find(&self, request: &dyn RequestView, stale: Stale) -> Option<Reply> {
        let entry = self.cache.get(&self.key(request, stale.audience)?)?;
        let copy = entry.iter().find(|v| v.values == Key::of_headers(request, &v.vary))?;
        let age = self.clock.now().since(copy.made);
        (age <= stale.max_age)
            .then(|| copy.reply.clone().with_header("age", age.as_secs().to_string()))
    }

    /// Takes note of the handler's answer to a request that `began`. If it can be kept, the result
    /// collects its body.
    pub(super) fn offer<'h>(
        self: &Arc<Self>,
        request: &dyn RequestView,
        began: Began,
        audience: Audience,
        status: u16,
        headers: impl Iterator<Item = (&'h str, &'h [u8])>,
    ) -> Option<Capture> {
        let key = self.key(request, audience)?;
        if matches!(status, 401 | 403 | 404 | 410) {
            let mut removed = self.removed.lock();
            removed[self.stripe(&key)] = self.removals.fetch_add(1, Relaxed) + 1;
            self.cache.remove(&key);
            return None;
        }
        if status != 200 || request.method() != "GET" {
            return None;
        }
        let (mut reply, mut vary, mut length) = (Reply::new(200), Vec::new(), None);
        for (name, line) in headers {
            let text = String::from_utf8_lossy(line).to_ascii_lowercase();
            let mut words =
                text.split(',').map(|word| word.split('=').next().unwrap_or(word).trim());
            let forbids =
                |word| word == "no-store" || (word == "private" && audience == Audience::Public);
            match name {
                "set-cookie" | "trailer" => return None,
                "content-type" if text.starts_with("text/event-stream") => return None,
                "cache-control" if words.any(forbids) => return None,
                "vary" => vary.extend(words.map(str::to_owned)),
                "content-encoding" => vary.push("accept-encoding".to_owned()),
                "content-length" => length = text.trim().parse().ok(),
                _ => {}
            }
            if !NOT_REPLAYED.contains(&name) {
                reply = reply.with_header(name, Bytes::copy_from_slice(line));
            }
        }
        if vary.iter().any(|name| name == "*") || length > Some(LARGEST_COPY) {
            return None;
        }
        let variant =
            Variant { values: Key::of_headers(request, &vary), vary, reply, made: began.at };
        Some(Capture {
            body: Collected { copies: self.clone(), bytes: Vec::new(), counted: 0 },
            key,
            variant,
            began,
            length,
        })
    }
}

/// An answer whose body is still on its way.
pub(super) struct Capture {
    key: Key,
    variant: Variant,
    began: Began,
    body: Collected,
    /// The declared `Content-Length`.
    length: Option<usize>,
}

struct Collected {
    copies: Arc<Copies>,
    bytes: Vec<u8>,
    /// Its part of [`Copies::collecting`].
    counted: u64,
}

impl Drop for Collected {
    fn drop(&mut self) {
        self.copies.collecting.fetch_sub(self.counted, Relaxed);
    }
}

impl Capture {
    /// False once the body is too large to keep.
    pub(super) fn push(&mut self, chunk: &[u8]) -> bool {
        let (Collected { copies, bytes, counted }, size) = (&mut self.body, chunk.len() as u64);
        *counted += size;
        let all = copies.collecting.fetch_add(size, Relaxed) + size;
        let fits = bytes.len() + chunk.len() <= LARGEST_COPY && all <= copies.max_bytes;
        if fits {
            bytes.extend_from_slice(chunk);
        }
        fits
    }

    /// For a body that has ended.
    pub(super) fn keep(self) {
        let Self { key, mut variant, began, mut body, length } = self;
        if length.is_some_and(|length| length != body.bytes.len()) {
            return;
        }
        variant.reply.body = std::mem::take(&mut body.bytes).into_boxed_slice().into();
        let copies = &body.copies;
        let removed = copies.removed.lock();
        let mut entry = copies.cache.peek(&key).unwrap_or_default();
        let is_twin =
            |other: &Arc<Variant>| other.vary == variant.vary && other.values == variant.values;
        let outdated = entry.iter().any(|other| is_twin(other) && other.made > variant.made);
        if began.removals >= removed[copies.stripe(&key)] && !outdated {
            // Under another `Vary`, an older copy would match requests that it no longer should.
            entry.retain(|other| other.vary == variant.vary && !is_twin(other));
            entry.truncate(MOST_VARIANTS - 1);
            entry.insert(0, Arc::new(variant));
            copies.cache.insert(key, entry);
        }
    }
}
