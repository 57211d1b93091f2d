//! The parts of a limit's key, taken from a request.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::sync::Arc;

use percent_encoding::percent_decode;

use super::address::{Address, Clients};
use crate::gate::config::KeyPart;
use crate::gate::hints::Hints;
use crate::gate::request::{Identity, RequestView};
use crate::gate::routes::Matches;
use crate::values::key::KeyWriter;
use crate::values::refusal::Reason;

const LONGEST_PART: usize = 16 << 10;

pub(crate) type KeyFn = Arc<dyn Fn(&dyn RequestView) -> Option<String> + Send + Sync>;

/// A [`KeyPart`], with its closure if it is a custom one.
pub(crate) struct Source {
    pub(crate) part: KeyPart,
    /// The index of the limit that it belongs to.
    pub(crate) limit: usize,
    pub(crate) closure: Option<KeyFn>,
}

/// A request, and what has been worked out about its sender so far.
pub(crate) struct Caller<'a, 'r, R> {
    pub(crate) request: &'a R,
    pub(crate) matches: &'a Matches<'r>,
    clients: &'a Clients,
    hints: &'a Hints,
    forwarded: OnceCell<Option<Address>>,
    identity: OnceCell<Option<Identity>>,
}

impl<'a, 'r, R: RequestView> Caller<'a, 'r, R> {
    #[inline]
    pub(crate) fn new(
        request: &'a R,
        clients: &'a Clients,
        matches: &'a Matches<'r>,
        hints: &'a Hints,
    ) -> Self {
        Self {
            hints,
            request,
            clients,
            matches,
            forwarded: OnceCell::new(),
            identity: OnceCell::new(),
        }
    }

    #[inline(always)]
    pub(crate) fn address(&self) -> Result<Address, Reason> {
        self.clients.address(self.request, &self.forwarded).ok_or_else(|| {
            self.hints.no_address();
            Reason::NoClientAddress
        })
    }

    pub(crate) fn identity(&self) -> Option<&Identity> {
        self.identity.get_or_init(|| self.request.identity()).as_ref()
    }

    #[inline(always)]
    pub(crate) fn write_key(&self, key: &[Source], out: &mut impl KeyWriter) -> Result<(), Reason> {
        for source in key {
            let written = match source.part {
                KeyPart::Ip => false,
                KeyPart::Global => true,
                _ => self.write_text(source, out)?,
            };
            if !written {
                self.clients.write(self.address()?, out);
            }
        }
        Ok(())
    }

    /// False if the request lacks this part.
    fn write_text(&self, source: &Source, out: &mut impl KeyWriter) -> Result<bool, Reason> {
        let mut value = Sole::default();
        match &source.part {
            KeyPart::Ip | KeyPart::Global => {}
            KeyPart::User => value.offer(self.identity().map(|who| who.user().as_bytes())),
            KeyPart::Route => value.offer(self.matches.pattern().map(str::as_bytes)),
            KeyPart::Param(name) => {
                let readings = self.matches.param(name, source.limit, self.request.path());
                readings.for_each(|text| value.offer(Some(plain(text))));
            }
            KeyPart::Header(name) => {
                self.request.header_lines(name, &mut |line| value.offer(Some(line.trim_ascii())));
            }
            KeyPart::Query(name) => {
                let query = self.request.query().unwrap_or_default().as_bytes();
                for (_, text) in form_urlencoded::parse(query).filter(|(key, _)| key == name) {
                    value.offer(Some(plain(text)));
                }
            }
            KeyPart::Cookie(name) => self.request.header_lines("cookie", &mut |line| {
                for pair in line.split(|byte| *byte == b';') {
                    value.offer(cookie(pair, name));
                }
            }),
            KeyPart::Custom(_) => {
                let text = source.closure.as_ref().and_then(|closure| closure(self.request));
                value.offer(text.map(String::into_bytes));
            }
        }
        match value.first.as_deref() {
            _ if value.ambiguous => Err(Reason::AmbiguousKey),
            None | Some([]) => Ok(false),
            Some(bytes) if bytes.len() > LONGEST_PART => Err(Reason::KeyTooLong),
            Some(bytes) => {
                out.bytes(bytes);
                Ok(true)
            }
        }
    }
}

/// The one value of a part. With two, the gate and the handler might each read another.
#[derive(Default)]
struct Sole<'a> {
    first: Option<Cow<'a, [u8]>>,
    ambiguous: bool,
}

impl<'a> Sole<'a> {
    fn offer(&mut self, value: Option<impl Into<Cow<'a, [u8]>>>) {
        match (&self.first, value.map(Into::into)) {
            (_, None) => {}
            (None, value) => self.first = value,
            (Some(first), Some(value)) => self.ambiguous |= *first != value,
        }
    }
}

/// A handler that takes an integer reads `7`, `07` and `+7` alike, so they must be one key.
fn plain(text: Cow<'_, str>) -> Cow<'_, [u8]> {
    // In a query, `+` has become a space.
    let padded = text.starts_with(['0', '+', '-', ' ']);
    match (text.trim_start().parse::<i128>(), text) {
        (Ok(number), _) if padded => number.to_string().into_bytes().into(),
        (_, Cow::Borrowed(text)) => text.as_bytes().into(),
        (_, Cow::Owned(text)) => text.into_bytes().into(),
    }
}

/// Cookie libraries unquote and percent-decode, so those spellings must be one key.
fn cookie<'a>(pair: &'a [u8], name: &str) -> Option<Cow<'a, [u8]>> {
    let mut halves = pair.splitn(2, |byte| *byte == b'=').map(<[u8]>::trim_ascii);
    let (key, value) = (halves.next()?, halves.next()?);
    let value = value.strip_prefix(b"\"").and_then(|v| v.strip_suffix(b"\"")).unwrap_or(value);
    percent_decode(key).eq(name.bytes()).then(|| percent_decode(value).into())
}
