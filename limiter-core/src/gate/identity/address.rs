//! The client's address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net};
use smallvec::SmallVec;

use super::forwarding::Syntax;
use crate::gate::config::ClientConfig;
use crate::gate::request::{Peer, RequestView, is_token};
use crate::values::error::{ConfigError, require};

/// More proxies in a row than any real deployment has.
const MOST_HOPS: usize = 32;

/// Gives every spelling of an address the same value. An IPv4 client may arrive mapped into IPv6,
/// or through NAT64, whose clients would otherwise all fall in one /64.
#[inline]
fn canonical(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if v6.segments().starts_with(&[0x64, 0xff9b, 0, 0, 0, 0]) => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        _ => address.to_canonical(),
    }
}

/// A list of networks.
#[derive(Debug, Default)]
pub(crate) struct Networks(Vec<IpNet>);

impl Networks {
    pub(crate) fn parse<'a>(
        field: &str,
        entries: impl IntoIterator<Item = &'a String>,
    ) -> Result<Self, ConfigError> {
        let parse = |entry: &String| {
            let text = entry.replace(char::is_whitespace, "");
            let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
            let network = network.map_err(|_| {
                let fix = "write one like 192.0.2.7 or 10.0.0.0/8";
                let entry = entry.escape_debug();
                ConfigError::new(field, format_args!("`{entry}` is no address or network; {fix}"))
            })?;
            Ok(match (canonical(network.addr()), network.prefix_len().checked_sub(96)) {
                (IpAddr::V4(v4), Some(bits)) => Ipv4Net::new(v4, bits).map_or(network, IpNet::V4),
                _ => network,
            })
        };
        entries.into_iter().map(parse).collect::<Result<_, _>>().map(Self)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(crate) fn contains(&self, address: IpAddr) -> bool {
        self.0.iter().any(|network| network.contains(&address))
    }
}

/// Finds the client behind a request.
#[derive(Debug)]
pub(crate) struct Clients {
    proxies: Networks,
    trusts_unix: bool,
    header: String,
    syntax: Syntax,
    ipv6_mask: u128,
}

impl Clients {
    pub(crate) fn new(config: &ClientConfig) -> Result<Self, ConfigError> {
        let is_unix = |entry: &&String| entry.trim().eq_ignore_ascii_case("unix");
        let (unix, networks): (Vec<_>, Vec<_>) = config.trusted_proxies.iter().partition(is_unix);
        let header = config.header.as_deref().unwrap_or("x-forwarded-for").trim().to_lowercase();
        require(is_token(&header), "header", "must be the name of one header")?;
        require((1..=128).contains(&config.ipv6_prefix), "ipv6_prefix", "must be from 1 to 128")?;
        Ok(Self {
            proxies: Networks::parse("trusted_proxies", networks)?,
            trusts_unix: !unix.is_empty(),
            syntax: Syntax::of(&header),
            header,
            ipv6_mask: u128::MAX << (128 - config.ipv6_prefix),
        })
    }

    pub(crate) fn trusts_nobody(&self) -> bool {
        self.proxies.is_empty() && !self.trusts_unix
    }

    pub(crate) fn header(&self) -> &str {
        &self.header
    }

    #[inline]
    pub(crate) fn address(&self, request: &impl RequestView) -> Option<IpAddr> {
        match request.peer()? {
            Peer::Ip(peer) => {
                let peer = canonical(peer);
                let forwarded = self.proxies.contains(peer).then(|| self.forwarded(request));
                forwarded.flatten().or(Some(peer))
            }
            Peer::Unix => self.trusts_unix.then(|| self.forwarded(request))?,
        }
    }

    /// Walks the header from the right. Each entry was written by the hop after it, so the walk ends
    /// at the first untrusted one, or before an entry that is not an address.
    fn forwarded(&self, request: &dyn RequestView) -> Option<IpAddr> {
        let mut lines = SmallVec::<[&[u8]; 4]>::new();
        request.header_lines(&self.header, &mut |line| lines.push(line));
        let most = if self.syntax == Syntax::Single { 1 } else { MOST_HOPS };
        let hops = lines.iter().rev().flat_map(|line| self.syntax.hops_from_right(line));
        let mut client = None;
        for hop in hops.take(most).map_while(|hop| hop.map(canonical)) {
            client = Some(hop);
            if !self.proxies.contains(hop) {
                break;
            }
        }
        client
    }

    /// The part of an address that makes one client.
    #[inline]
    pub(crate) fn subscriber(&self, address: IpAddr) -> IpAddr {
        match address {
            IpAddr::V4(_) => address,
            IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits() & self.ipv6_mask).into(),
        }
    }
}
