//! A limit's key, taken from a request or given by a handler.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use percent_encoding::percent_decode;
use smallvec::SmallVec;

use super::address::{Address, Clients};
use super::current::Client;
use super::fields::BodyFields;
use super::hints::GateHints;
use super::request::{Identity, RequestView};
use super::spelling::{self, HeaderSyntax, into_bytes};
use crate::algorithms::fair::CallerId;
use crate::gate::routes::{Matches, Pattern, RouteId, Router};
use crate::store::memory::Digester;
use crate::values::key::{Key, KeyWriter};
use crate::values::key_part::{BodyFormat, KeyPart};
use crate::values::refusal::Reason;

const MAX_PART_BYTES: usize = 16 << 10;
/// Browsers send a cookie once for each domain and path that has set it, and each value is charged.
const MAX_KEYS_PER_LIMIT: usize = 8;

pub(crate) type KeyFn = Arc<dyn Fn(&dyn RequestView) -> Option<String> + Send + Sync>;

/// A [`KeyPart`], with what it takes to read it.
pub(crate) struct KeySource {
    pub(crate) part: KeyPart,
    syntax: HeaderSyntax,
    /// For a custom part.
    pub(crate) closure: Option<KeyFn>,
    /// For a parameter: the routes that name its limit or backend, in order.
    pub(crate) listed_by: Vec<RouteId>,
}

impl KeySource {
    pub(crate) fn new(mut part: KeyPart) -> Self {
        let mut syntax =
            if part == KeyPart::Host { HeaderSyntax::HostName } else { HeaderSyntax::Exact };
        if let KeyPart::Header(name) = &mut part {
            name.make_ascii_lowercase();
            syntax = HeaderSyntax::of(name);
        }
        Self { part, syntax, closure: None, listed_by: Vec::new() }
    }

    fn format(&self) -> Option<BodyFormat> {
        self.part.body_field().map(|(format, _)| format)
    }
}

/// The parts that make the key for a body of this `format`, which is by default the first that they
/// name. Those in the other format are left out, so `json:email` with `form:email` is one value.
#[inline]
fn parts_for(
    sources: &[KeySource],
    format: Option<BodyFormat>,
) -> impl Iterator<Item = &KeySource> {
    let mut chosen = format;
    sources
        .iter()
        .filter(move |own| own.format().is_none_or(|own| own == *chosen.get_or_insert(own)))
}

/// The different values that a request has for one part. An empty one stands for the address.
pub(super) type Values<'a> = SmallVec<[Cow<'a, [u8]>; 1]>;

/// One key of a request.
#[derive(Clone, Copy)]
pub(crate) struct RequestKey<'a> {
    /// A value for each part that is not `global`. An empty one stands for the address.
    parts: &'a [&'a [u8]],
    /// The part of the address that makes one client, if the key needs it.
    client: Address,
}

impl Key for RequestKey<'_> {
    #[inline(always)]
    fn write(&self, out: &mut impl KeyWriter) {
        for value in self.parts {
            if value.is_empty() { out.address(self.client.into()) } else { out.bytes(value) }
        }
    }
}

/// A request, and what has been worked out about its sender so far.
pub(crate) struct Caller<'a, R> {
    pub(crate) request: &'a R,
    pub(super) router: &'a Router,
    pub(super) matches: &'a Matches,
    clients: &'a Clients,
    hints: &'a GateHints,
    /// `None` until the body has been read.
    body: Option<&'a BodyFields<'a>>,
    client: Client,
    identity: OnceCell<Option<Identity>>,
}

impl<'a, R: RequestView> Caller<'a, R> {
    #[inline(always)]
    pub(crate) fn new(
        request: &'a R,
        router: &'a Router,
        matches: &'a Matches,
        clients: &'a Clients,
        hints: &'a GateHints,
        client: Client,
    ) -> Self {
        Self {
            request,
            router,
            matches,
            clients,
            hints,
            body: None,
            client,
            identity: OnceCell::new(),
        }
    }

    pub(crate) fn with_body(self, body: &'a BodyFields<'a>) -> Self {
        Self { body: Some(body), ..self }
    }

    #[inline(always)]
    pub(crate) fn known_address(&self) -> Option<Address> {
        self.client.address(
            #[inline(always)]
            || self.request.peer(),
        )
    }

    #[inline(always)]
    pub(crate) fn address(&self) -> Result<Address, Reason> {
        self.known_address().ok_or_else(|| {
            self.hints.no_address();
            Reason::NoClientAddress
        })
    }

    pub(crate) fn identity(&self) -> Option<&Identity> {
        self.identity.get_or_init(|| self.request.identity()).as_ref()
    }

    /// Who the request is from, by a backend's `share_by` or else by user. This refuses nothing: a key
    /// that cannot be read gives way to the address, and requests without that are all one caller's.
    #[inline]
    pub(crate) fn id(&self, share_by: Option<&[KeySource]>, digester: &Digester) -> CallerId {
        let mut found = None;
        match share_by {
            None | Some([KeySource { part: KeyPart::User, .. }]) => {
                found = self.identity().map(|who| digester.digest(who.user()));
            }
            Some([KeySource { part: KeyPart::Global, .. }]) => return CallerId::UNNAMED,
            Some(sources) => {
                let address = || self.known_address().ok_or(Reason::NoClientAddress);
                let mut first = |key: RequestKey<'_>| found = found.or(Some(digester.digest(key)));
                _ = self.composite_keys(sources, &address, &mut first);
            }
        }
        let client = || {
            Some(RequestKey { parts: &[&[]], client: self.clients.client(self.known_address()?) })
        };
        let digest = found.or_else(|| client().map(|key| digester.digest(key)));
        digest.map_or(CallerId::UNNAMED, |digest| CallerId(digest.0))
    }

    /// Calls `visit` with each key that the request has for a limit. That is one, unless a cookie
    /// came several times, or the body is in another limit's format.
    ///
    /// # Errors
    ///
    /// [`Reason::UnreadableBody`] if a part is in the body, and that has not been read.
    #[inline(always)]
    pub(crate) fn keys(
        &self,
        sources: &[KeySource],
        mut visit: impl FnMut(RequestKey<'_>),
    ) -> Result<(), Reason> {
        let [KeySource { part: KeyPart::Ip, .. }] = sources else {
            return self.composite_keys(sources, &|| self.address(), &mut visit);
        };
        visit(RequestKey { parts: &[&[]], client: self.clients.client(self.address()?) });
        Ok(())
    }

    #[inline(never)]
    fn composite_keys(
        &self,
        sources: &[KeySource],
        address: &dyn Fn() -> Result<Address, Reason>,
        visit: &mut dyn FnMut(RequestKey<'_>),
    ) -> Result<(), Reason> {
        let (mut parts, mut combinations) = (SmallVec::<[Values<'_>; 4]>::new(), 1);
        let mut client = Address::UNSPECIFIED;
        let mut format = None;
        if sources.iter().any(|source| source.part.is_in_body()) {
            format = self.body.ok_or(Reason::UnreadableBody)?.format;
            if !parts_for(sources, format).any(|source| source.part.is_in_body()) {
                return Ok(());
            }
        }
        for source in parts_for(sources, format) {
            let values = self.values(source);
            combinations *= values.len().max(1);
            let may_repeat = matches!(source.part, KeyPart::Cookie(_));
            if (values.len() > 1 && !may_repeat) || combinations > MAX_KEYS_PER_LIMIT {
                return Err(Reason::AmbiguousKey);
            } else if values.iter().any(|value| value.len() > MAX_PART_BYTES) {
                return Err(Reason::KeyTooLong);
            } else if values.iter().any(|value| value.is_empty()) {
                client = self.clients.client(address()?);
            }
            parts.push(values);
        }
        for mut combination in 0..combinations {
            let mut pick = |count: usize| {
                let index = combination % count;
                combination /= count;
                index
            };
            let chosen = parts.iter().filter_map(|values| match &values[..] {
                [] => None,
                [only] => Some(&**only),
                several => Some(&*several[pick(several.len())]),
            });
            visit(RequestKey { parts: &chosen.collect::<SmallVec<[_; 4]>>(), client });
        }
        Ok(())
    }

    /// None for `global`, and otherwise at least one.
    pub(super) fn values<'s>(&'s self, source: &'s KeySource) -> Values<'s> {
        let mut values = Values::new();
        let mut offer = |value: Cow<'s, [u8]>| {
            if values.len() <= MAX_KEYS_PER_LIMIT && !values.contains(&value) {
                values.push(value);
            }
        };
        let request = self.request;
        match &source.part {
            KeyPart::Global => return values,
            KeyPart::Ip => {}
            KeyPart::Json(_) | KeyPart::Form(_) => {
                let text = self.body.and_then(|body| body.value(&source.part));
                text.into_iter().for_each(|text| offer(text.as_bytes().into()));
            }
            KeyPart::User => {
                self.identity().into_iter().for_each(|who| offer(who.user().as_bytes().into()))
            }
            KeyPart::Route => {
                let pattern = self.matches.routes().next().map(|id| self.router.pattern(id));
                pattern.into_iter().for_each(|pattern| offer(pattern.text.as_bytes().into()));
            }
            KeyPart::Param(name) => {
                let readings =
                    self.router.param(self.matches, name, &source.listed_by, request.path());
                readings.for_each(|text| offer(into_bytes(spelling::value(text))));
            }
            KeyPart::Host | KeyPart::Header(_) => {
                let name = if let KeyPart::Header(name) = &source.part { name } else { "host" };
                request.header_lines(name, &mut |line| offer(source.syntax.tidy(line)));
                // A handler may read either, so the two must agree.
                if let Some(authority) = request.authority().filter(|_| name == "host") {
                    offer(source.syntax.tidy(authority.as_bytes()));
                }
            }
            KeyPart::Query(name) => {
                let pairs = form_urlencoded::parse(request.query().unwrap_or_default().as_bytes());
                let texts = pairs.filter(|(key, _)| key == name).map(|(_, text)| text);
                texts.for_each(|text| offer(into_bytes(spelling::value(text))));
            }
            KeyPart::Cookie(name) => request.header_lines("cookie", &mut |line| {
                line.split(|byte| *byte == b';')
                    .filter_map(|pair| cookie(pair, name))
                    .for_each(&mut offer);
            }),
            KeyPart::Custom(_) => {
                let text = source.closure.as_ref().and_then(|closure| closure(request));
                text.into_iter().for_each(|text| offer(text.into_bytes().into()));
            }
        }
        if values.is_empty() {
            values.push(Cow::Borrowed(&[]));
        }
        values
    }
}

/// Cookie libraries unquote and percent-decode, so those spellings must be one key.
pub(super) fn cookie<'a>(pair: &'a [u8], name: &str) -> Option<Cow<'a, [u8]>> {
    let mut halves = pair.splitn(2, |byte| *byte == b'=').map(<[u8]>::trim_ascii);
    let (key, value) = (halves.next()?, halves.next()?);
    let value = value.strip_prefix(b"\"").and_then(|v| v.strip_suffix(b"\"")).unwrap_or(value);
    percent_decode(key).eq(name.bytes()).then(|| percent_decode(value).into())
}

/// A key that a handler gives, respelled as a request with those values would have it.
pub(crate) struct HandlerKey<'a, K> {
    pub(crate) key: K,
    pub(crate) sources: &'a [KeySource],
    pub(crate) clients: &'a Clients,
    /// Reads text as an address in any part, to find the bucket of requests that lack that part.
    pub(crate) as_addresses: bool,
}

impl<K: Key> Key for HandlerKey<'_, K> {
    fn write(&self, out: &mut impl KeyWriter) {
        let mut sources = parts_for(self.sources, None)
            .filter(|source| source.part != KeyPart::Global)
            .peekable();
        if sources.peek().is_some() {
            let Self { clients, as_addresses, .. } = *self;
            self.key.write(&mut Respeller { sources, clients, as_addresses, out });
        }
    }
}

struct Respeller<'a, S, W> {
    /// The parts still to come.
    sources: S,
    clients: &'a Clients,
    as_addresses: bool,
    out: &'a mut W,
}

impl<'a, S: Iterator<Item = &'a KeySource>, W: KeyWriter> KeyWriter for Respeller<'_, S, W> {
    fn bytes(&mut self, bytes: &[u8]) {
        let (Some(source), Ok(text)) = (self.sources.next(), str::from_utf8(bytes)) else {
            return self.out.bytes(bytes);
        };
        // An IPv6 client is a network, and may be given as one.
        let network = || text.trim().parse::<ipnet::Ipv6Net>().ok().map(|net| net.addr().into());
        let with_port = || text.trim().parse::<SocketAddr>().ok().map(|socket| socket.ip());
        let address = || text.trim().parse().ok().or_else(with_port).or_else(network);
        if (self.as_addresses || source.part == KeyPart::Ip)
            && let Some(address) = address()
        {
            return self.out.address(self.clients.client(Address::new(address)).into());
        }
        match &source.part {
            KeyPart::Host | KeyPart::Header(_) => self.out.bytes(&source.syntax.tidy(bytes)),
            KeyPart::Json(_) | KeyPart::Form(_) => self.out.bytes(spelling::field(text).as_bytes()),
            KeyPart::Param(_) | KeyPart::Query(_) => {
                self.out.bytes(spelling::value(text.into()).as_bytes())
            }
            KeyPart::Route => match text.parse::<Pattern>() {
                Ok(pattern) => self.out.bytes(pattern.text.as_bytes()),
                Err(_) => self.out.bytes(bytes),
            },
            _ => self.out.bytes(bytes),
        }
    }

    /// A request's numbers are text.
    fn integer(&mut self, integer: i128) {
        self.bytes(itoa::Buffer::new().format(integer).as_bytes());
    }

    fn address(&mut self, address: IpAddr) {
        match self.sources.next().map(|source| source.syntax) {
            Some(HeaderSyntax::Addresses(_)) if !self.as_addresses => {
                self.out.bytes(address.to_string().as_bytes())
            }
            _ => self.out.address(self.clients.client(Address::new(address)).into()),
        }
    }
}
