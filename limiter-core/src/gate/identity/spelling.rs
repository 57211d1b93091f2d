//! One spelling for values that mean the same, so that respelling one gets no fresh bucket.
//!
//! Keys in Redis are made from these, so each is the spelling that clients usually send.

use std::borrow::Cow;
use std::net::Ipv6Addr;

use percent_encoding::percent_decode_str;

use super::forwarding;

/// A value from a path or a query. Handlers read `7`, `07` and `+7` as one integer, and a UUID in
/// either letter case, in braces or as a URN as one UUID.
pub(crate) fn value(text: Cow<'_, str>) -> Cow<'_, str> {
    // In a query, `+` has become a space.
    if text.starts_with(['0', '+', '-', ' '])
        && let Ok(number) = text.trim_start().parse::<i128>()
    {
        return number.to_string().into();
    }
    let braced = text.strip_prefix('{').and_then(|inner| inner.strip_suffix('}'));
    let bare = braced.or_else(|| text.strip_prefix("urn:uuid:")).unwrap_or(&text);
    let fits = |(at, byte): (usize, u8)| match at {
        8 | 13 | 18 | 23 if bare.len() == 36 => byte == b'-',
        _ => byte.is_ascii_hexdigit(),
    };
    let is_plain = bare.len() == text.len() && !bare.bytes().any(|byte| byte.is_ascii_uppercase());
    if matches!(bare.len(), 32 | 36) && !is_plain && bare.bytes().enumerate().all(fits) {
        return bare.to_ascii_lowercase().into();
    }
    text
}

/// A field of a body: trimmed, case-folded, and then spelled as a [`value`].
///
/// The trip through upper case joins what lower case alone leaves apart, such as `ß` and `ss`, so
/// texts are one key whichever way a handler ignores their case.
pub(super) fn field(text: &str) -> String {
    if text.is_ascii() {
        return value(text.trim().to_ascii_lowercase().into()).into_owned();
    }
    let upper = text.trim().chars().flat_map(char::to_lowercase).flat_map(char::to_uppercase);
    value(upper.flat_map(char::to_lowercase).collect()).into_owned()
}

/// A host and its port, as in `Host`: in lower case, and without a final dot or a default port.
pub(crate) fn host(text: &str) -> Cow<'_, str> {
    let is_plain =
        |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte);
    if text.bytes().all(is_plain) {
        return text.trim_end_matches('.').into();
    }
    let text = text.rsplit('@').next().unwrap_or(text);
    let split = text.rsplit_once(':').filter(|(_, port)| port.bytes().all(|b| b.is_ascii_digit()));
    let (name, port) = split.unwrap_or((text, ""));
    let name = match name.trim_matches(['[', ']']).parse::<Ipv6Addr>() {
        Ok(address) => format!("[{address}]"),
        Err(_) => percent_decode_str(name).decode_utf8_lossy().to_ascii_lowercase(),
    };
    // Behind a proxy the scheme is not known, so the default port of either is dropped.
    match (name.trim_end_matches('.'), port.trim_start_matches('0')) {
        (name, "" | "80" | "443") => name.to_owned().into(),
        (name, port) => format!("{name}:{port}").into(),
    }
}

/// A [`host`] without its port, which a client can choose freely because servers route by the name.
pub(super) fn host_name(text: &str) -> Cow<'_, str> {
    let text = text.rsplit('@').next().unwrap_or(text);
    let start = if text.starts_with('[') { text.find(']').unwrap_or(0) } else { 0 };
    host(text[start..].find(':').map_or(text, |at| &text[..start + at]))
}

/// How the values of one header are compared.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum HeaderSyntax {
    /// Byte for byte, which is all that is known of a header that is not standard.
    Exact,
    Host,
    /// A host whose port does not matter.
    HostName,
    Url,
    /// A scheme, whose letter case does not matter, then credentials, whose case does.
    Credentials,
    /// A list in which neither letter case nor white space matters.
    Tokens,
    /// A list of addresses.
    Addresses(forwarding::Syntax),
}

impl HeaderSyntax {
    /// `name` is in lower case.
    pub(super) fn of(name: &str) -> Self {
        match name {
            "host" | "x-forwarded-host" => Self::Host,
            "origin" | "referer" => Self::Url,
            "authorization" | "proxy-authorization" => Self::Credentials,
            "content-type" | "content-encoding" | "content-language" | "x-forwarded-proto"
            | "accept" | "accept-charset" | "accept-encoding" | "accept-language" => Self::Tokens,
            "x-forwarded-for"
            | "x-real-ip"
            | "x-client-ip"
            | "true-client-ip"
            | "fly-client-ip"
            | "cf-connecting-ip"
            | "fastly-client-ip"
            | "cloudfront-viewer-address" => Self::Addresses(forwarding::Syntax::of(name)),
            _ => Self::Exact,
        }
    }

    /// The one spelling of a header's `line`.
    #[inline]
    pub(super) fn tidy(self, line: &[u8]) -> Cow<'_, [u8]> {
        let line = line.trim_ascii();
        let text = Some(line).filter(|_| self != Self::Exact).and_then(|l| str::from_utf8(l).ok());
        text.and_then(|text| self.tidy_text(text)).map_or(line.into(), into_bytes)
    }

    /// The one spelling of `text`; `None` if that is `text` itself.
    fn tidy_text(self, text: &str) -> Option<Cow<'_, str>> {
        Some(match self {
            Self::Exact => return None,
            Self::Host => host(text),
            Self::HostName => host_name(text),
            Self::Url => {
                let (scheme, rest) = text.split_once("://")?;
                let (authority, rest) =
                    rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
                format!("{}://{}{rest}", scheme.to_ascii_lowercase(), host(authority)).into()
            }
            Self::Credentials => {
                let (scheme, credentials) = text.split_once([' ', '\t'])?;
                let (initial, rest) = scheme.split_at_checked(1)?;
                let is_plain = !initial.bytes().any(|b| b.is_ascii_lowercase())
                    && !rest.bytes().any(|b| b.is_ascii_uppercase())
                    && !credentials.starts_with([' ', '\t'])
                    && text.as_bytes()[scheme.len()] == b' ';
                let (initial, rest) = (!is_plain)
                    .then(|| (initial.to_ascii_uppercase(), rest.to_ascii_lowercase()))?;
                format!("{initial}{rest} {}", credentials.trim_start()).into()
            }
            Self::Tokens => {
                let text = text.replace([' ', '\t', '"'], "").to_ascii_lowercase();
                let items = text.split(',').filter(|item| !item.is_empty());
                items.collect::<Vec<_>>().join(",").into()
            }
            Self::Addresses(syntax) => {
                let hops = syntax.hops_from_right(text.as_bytes());
                let hops = hops.map(|hop| Some(hop?.to_canonical().to_string()));
                let mut hops = hops.collect::<Option<Vec<_>>>()?;
                hops.reverse();
                hops.join(", ").into()
            }
        })
    }
}

pub(super) fn into_bytes(text: Cow<'_, str>) -> Cow<'_, [u8]> {
    match text {
        Cow::Borrowed(text) => text.as_bytes().into(),
        Cow::Owned(text) => text.into_bytes().into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spelling_of_a_header_is_the_one_that_all_others_become() {
        for (name, usual, others) in [
            (
                "host",
                "a.test",
                &["A.Test", "a.test.", "a.test:80", "a.test:0443", "a.test:", "%61.test"][..],
            ),
            ("host", "a.test:8080", &["A.test.:08080"]),
            ("host", "[2001:db8::1]", &["[2001:DB8:0::0001]:443"]),
            ("origin", "https://a.test", &["HTTPS://A.test:443"]),
            ("referer", "https://a.test/Page?Q", &["https://A.TEST./Page?Q"]),
            ("authorization", "Bearer aB3", &["bearer aB3", "BEARER   aB3", "Bearer\taB3"]),
            ("accept-language", "sv,en;q=0.5", &["SV, en ; Q=0.5,"]),
            ("x-real-ip", "192.0.2.1", &["::ffff:192.0.2.1", "192.0.2.1:80"]),
            ("x-forwarded-for", "2001:db8::1, 192.0.2.1", &["[2001:DB8::1]:1,192.0.2.1"]),
            ("x-api-key", "aB3", &[" aB3 "]),
        ] {
            for spelling in others.iter().chain([&usual]) {
                assert_eq!(
                    HeaderSyntax::of(name).tidy(spelling.as_bytes()),
                    usual.as_bytes(),
                    "{spelling}"
                );
            }
        }
    }

    #[test]
    fn a_field_has_the_key_of_its_upper_and_its_lower_case() {
        for letter in (char::MIN..'\u{20000}').filter(|letter| letter.is_alphabetic()) {
            let text = format!("a{letter}");
            let key = field(&text);
            assert_eq!(
                [&text.to_uppercase(), &text.to_lowercase(), &key].map(|t| field(t)),
                [&*key; 3]
            );
        }
    }

    #[test]
    fn integers_and_uuids_have_one_spelling_and_other_text_keeps_its_own() {
        let uuid = "067e5502-10b1-426f-9247-bb680e5fe0c8";
        let upper = uuid.to_uppercase();
        for spelling in [uuid, &upper, &format!("{{{upper}}}"), &format!("urn:uuid:{uuid}")] {
            assert_eq!(value(spelling.into()), uuid);
        }
        assert_eq!(
            ["07", "+7", " 7", "Ann", "0x7"].map(|text| value(text.into())),
            ["7", "7", "7", "Ann", "0x7"]
        );
    }
}
