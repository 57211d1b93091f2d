//! Reads forwarding headers from the right, so that nothing a client wrote on the left can change
//! how a proxy's entry is read.

use std::net::IpAddr;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Syntax {
    /// Addresses between commas.
    List,
    /// RFC 7239.
    Forwarded,
    /// One address, which the proxy overwrites.
    Single,
    /// One address and always a port, with no brackets around IPv6, as CloudFront sends.
    WithPort,
}

impl Syntax {
    pub(super) fn of(header: &str) -> Self {
        match header {
            "forwarded" => Self::Forwarded,
            "cloudfront-viewer-address" => Self::WithPort,
            _ if header.ends_with("forwarded-for") => Self::List,
            _ => Self::Single,
        }
    }

    /// `None` for an entry that is not an address.
    pub(super) fn hops_from_right(self, line: &[u8]) -> impl Iterator<Item = Option<IpAddr>> {
        rsplit_unquoted(line, b',').map(move |hop| match self {
            Self::List | Self::Single => address(hop),
            Self::WithPort => without_port(hop).or_else(|| address(hop)),
            Self::Forwarded => {
                let mut values = rsplit_unquoted(hop, b';').filter_map(|pair| {
                    let (name, value) = pair.trim_ascii().split_at_checked(4)?;
                    name.eq_ignore_ascii_case(b"for=").then_some(value)
                });
                // With two, one came from a value that the proxy failed to quote.
                values.next().filter(|_| values.next().is_none()).and_then(address)
            }
        })
    }
}

fn rsplit_unquoted(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(text);
    std::iter::from_fn(move || {
        let text = rest.take()?;
        let mut quoted = false;
        for (at, &byte) in text.iter().enumerate().rev() {
            // Seen from the right, a quote after a backslash can only be an escaped one.
            if byte == b'"' && !(quoted && text[..at].ends_with(b"\\")) {
                quoted = !quoted;
            } else if byte == separator && !quoted {
                rest = Some(&text[..at]);
                return Some(&text[at + 1..]);
            }
        }
        Some(text)
    })
}

/// An address, with or without quotes, brackets, a zone and a port.
fn address(entry: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(entry.trim_ascii()).ok()?;
    if let Ok(plain) = text.parse() {
        return Some(plain);
    }
    let text = text.trim_matches('"');
    let without_zone = |text: &str| text.split('%').next()?.parse().ok();
    if let Some(bracketed) = text.strip_prefix('[') {
        return without_zone(bracketed.split_once(']')?.0);
    }
    without_zone(text).or_else(|| without_port(text.as_bytes()))
}

/// An address without brackets, then a port.
fn without_port(entry: &[u8]) -> Option<IpAddr> {
    let (address, port) = str::from_utf8(entry.trim_ascii()).ok()?.rsplit_once(':')?;
    // RFC 7239 allows a port that is hidden behind an underscore.
    address.parse().ok().filter(|_| port.parse::<u16>().is_ok() || port.starts_with('_'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn last(syntax: Syntax, line: &[u8]) -> Option<String> {
        syntax.hops_from_right(line).next().flatten().map(|hop| hop.to_string())
    }

    #[test]
    fn every_form_of_an_entry_is_read() {
        for (line, expected) in [
            (&b"junk, 192.0.2.1"[..], "192.0.2.1"),
            (b"\xff\",192.0.2.1:8080 ", "192.0.2.1"),
            (b"[2001:DB8::1]:443", "2001:db8::1"),
            (b"fe80::1%eth0", "fe80::1"),
            (b"2001:db8:1:1:a:b:c:d:443", "2001:db8:1:1:a:b:c:d"),
            (b"2001:db8::1:40001", "2001:db8::1"),
        ] {
            assert_eq!(last(Syntax::List, line).as_deref(), Some(expected));
        }
    }

    #[test]
    fn quoted_text_cannot_pose_as_a_hop() {
        for line in [
            &br#"for=192.0.2.1;host="x,for=198.51.100.6""#[..],
            br#"For="192.0.2.1:_port";host="x\";for=198.51.100.6,\\""#,
            br#"for="198.51.100.6, for=192.0.2.1"#,
        ] {
            assert_eq!(last(Syntax::Forwarded, line).as_deref(), Some("192.0.2.1"));
        }
        for line in [&b"for=unknown"[..], b"proto=https", b"for=192.0.2.1;for=198.51.100.6", b""] {
            assert_eq!(last(Syntax::Forwarded, line), None);
        }
    }
}
