//! The client's address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use smallvec::SmallVec;

use super::forwarding::Syntax;
use super::hints::GateHints;
use super::request::{Peer, RequestView};
use crate::config::ClientConfig;
use crate::values::error::{ConfigError, is_token, listing, require};

/// More proxies in a row than any real deployment has.
const MAX_HOPS: usize = 32;

/// A client's address, the same for every spelling. IPv4 is kept mapped into IPv6, as an integer
/// stays in registers where an `IpAddr` does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Address(u128);

impl Address {
    pub(super) const UNSPECIFIED: Self = Self(0);
    const MAPPED: u128 = 0xffff << 32;
    /// NAT64's clients would otherwise all fall in one /64.
    const NAT64: u128 = 0x0064_ff9b << 96;

    #[inline(always)]
    pub(crate) fn new(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(v4) => Self::MAPPED | u128::from(v4.to_bits()),
            IpAddr::V6(v6) if v6.to_bits() >> 32 == Self::NAT64 >> 32 => {
                v6.to_bits() ^ Self::NAT64 | Self::MAPPED
            }
            IpAddr::V6(v6) => v6.to_bits(),
        })
    }

    #[inline(always)]
    fn as_v4(self) -> Option<Ipv4Addr> {
        (self.0 >> 32 == Self::MAPPED >> 32).then(|| Ipv4Addr::from_bits(self.0 as u32))
    }
}

impl From<Address> for IpAddr {
    #[inline(always)]
    fn from(address: Address) -> Self {
        address.as_v4().map_or(Ipv6Addr::from_bits(address.0).into(), Self::V4)
    }
}

/// A set of networks, as ranges of addresses that are sorted and do not overlap.
#[derive(Debug, Default)]
pub(crate) struct Networks(Vec<Range>);

#[derive(Debug, Clone, Copy)]
struct Range {
    first: u128,
    last: u128,
}

impl Networks {
    pub(crate) fn parse<'a>(
        field: &str,
        entries: impl IntoIterator<Item = &'a String>,
    ) -> Result<Self, ConfigError> {
        let mut ranges = Vec::new();
        for entry in entries {
            let text = entry.replace(char::is_whitespace, "");
            let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
            let network = network.map_err(|_| {
                let fix = "write one like 192.0.2.7 or 10.0.0.0/8";
                let entry = entry.escape_debug();
                ConfigError::new(field, format_args!("`{entry}` is no address or network; {fix}"))
            })?;
            let host_bits = network.max_prefix_len() - network.prefix_len();
            let mask = u128::MAX.unbounded_shl(host_bits.into());
            let is_v4 = host_bits <= 32 && Address::new(network.addr()).as_v4().is_some();
            let address = match network {
                IpNet::V6(v6) if !is_v4 => v6.addr().to_bits(),
                _ => Address::new(network.addr()).0,
            };
            let (first, last) = (address & mask, address | !mask);
            if is_v4 || !(first..=last).contains(&Address::MAPPED) {
                ranges.push(Range { first, last });
            } else {
                // An IPv6 network such as ::/0 spans the mapped addresses, but means no IPv4 client.
                let after = Address::MAPPED + (1 << 32);
                ranges.push(Range { first, last: Address::MAPPED - 1 });
                ranges.extend((after <= last).then_some(Range { first: after, last }));
            }
        }
        ranges.sort_unstable_by_key(|range| range.first);
        ranges.dedup_by(|next, kept| {
            let overlaps = next.first <= kept.last;
            if overlaps {
                kept.last = kept.last.max(next.last);
            }
            overlaps
        });
        Ok(Self(ranges))
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(crate) fn contains(&self, address: Address) -> bool {
        let at = self.0.partition_point(|range| range.last < address.0);
        self.0.get(at).is_some_and(|range| range.first <= address.0)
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
    pub(crate) deny: Networks,
    pub(crate) except: Networks,
    /// `deny` and `except` in words, with a line for each that is set.
    pub(crate) lists: String,
}

impl Clients {
    pub(crate) fn new(config: &ClientConfig) -> Result<Self, ConfigError> {
        let is_unix = |entry: &&String| entry.trim().eq_ignore_ascii_case("unix");
        let (unix, networks): (Vec<_>, Vec<_>) = config.trusted_proxies.iter().partition(is_unix);
        let header = config.header.as_deref().unwrap_or("x-forwarded-for").trim().to_lowercase();
        require(is_token(&header), "header", "must be the name of one header")?;
        require((1..=128).contains(&config.ipv6_prefix), "ipv6_prefix", "must be from 1 to 128")?;
        let lists = [("denied", &config.deny), ("no limits for", &config.except)];
        let lists = lists.into_iter().filter(|(_, list)| !list.is_empty());
        Ok(Self {
            deny: Networks::parse("deny", &config.deny)?,
            except: Networks::parse("except", &config.except)?,
            lists: lists.map(|(what, list)| format!("{what}: {}\n", listing(list, ", "))).collect(),
            proxies: Networks::parse("trusted_proxies", networks)?,
            trusts_unix: !unix.is_empty(),
            syntax: Syntax::of(&header),
            header,
            ipv6_mask: u128::MAX << (128 - config.ipv6_prefix),
        })
    }

    /// The bits of an IPv6 address that make one client.
    pub(crate) fn ipv6_prefix(&self) -> u8 {
        self.ipv6_mask.count_ones() as u8
    }

    /// The forwarding header, if no proxy is trusted to send it.
    #[inline]
    pub(crate) fn ignored_header(&self) -> Option<&str> {
        (self.proxies.is_empty() && !self.trusts_unix).then_some(&self.header)
    }

    /// The address of the client behind `peer`. `forwarded` gives what the forwarding header says.
    #[inline(always)]
    pub(super) fn address(
        &self,
        peer: Option<Peer>,
        forwarded: impl FnOnce() -> Option<Address>,
    ) -> Option<Address> {
        match peer? {
            Peer::Ip(peer) => {
                let peer = Address::new(peer);
                if self.proxies.contains(peer) { forwarded().or(Some(peer)) } else { Some(peer) }
            }
            Peer::Unix => self.trusts_unix.then(forwarded)?,
        }
    }

    /// Walks the header from the right. Each entry was written by the hop after it, so the walk ends
    /// at the first untrusted one, or before an entry that is not an address, which `hints` counts.
    pub(super) fn forwarded(
        &self,
        request: &dyn RequestView,
        hints: &GateHints,
    ) -> Option<Address> {
        let mut lines = SmallVec::<[&[u8]; 4]>::new();
        request.header_lines(&self.header, &mut |line| lines.push(line));
        let count =
            if matches!(self.syntax, Syntax::List | Syntax::Forwarded) { MAX_HOPS } else { 1 };
        let mut client = None;
        for hop in lines.iter().rev().flat_map(|line| self.syntax.hops_from_right(line)).take(count)
        {
            let Some(hop) = hop.map(Address::new) else {
                hints.unreadable_entry(&self.header);
                break;
            };
            client = Some(hop);
            if !self.proxies.contains(hop) {
                break;
            }
        }
        client
    }

    /// The part of `address` that makes one client.
    #[inline(always)]
    pub(crate) fn client(&self, address: Address) -> Address {
        if address.as_v4().is_some() { address } else { Address(address.0 & self.ipv6_mask) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// Addresses near each other, near the mapped ones and at both ends of the space.
    fn address() -> impl Strategy<Value = IpAddr> {
        let bases = vec![0, Address::MAPPED - 64, Address::MAPPED + (1 << 32), u128::MAX - 63];
        let v6 = (prop::sample::select(bases), 0..64u128);
        prop_oneof![
            (any::<bool>(), 0..64u32).prop_map(|(high, low)| Ipv4Addr::from_bits(if high {
                !low
            } else {
                low
            })
            .into()),
            v6.prop_map(|(base, low)| Ipv6Addr::from_bits(base + low).into()),
        ]
    }

    proptest! {
        #[test]
        fn merged_ranges_hold_what_one_of_their_networks_holds(
            networks in vec((address(), prop_oneof![4 => 0..7u8, 1 => 0..=128u8]), 0..6),
            probes in vec(address(), 32),
        ) {
            let networks = Vec::from_iter(networks.into_iter().map(|(address, host_bits)| {
                let prefix = IpNet::from(address).max_prefix_len().saturating_sub(host_bits);
                IpNet::new(address, prefix).unwrap()
            }));
            let texts = Vec::from_iter(networks.iter().map(IpNet::to_string));
            let merged = Networks::parse("", &texts).unwrap();
            for probe in probes {
                let expected = networks.iter().any(|network| network.contains(&probe));
                prop_assert_eq!(merged.contains(Address::new(probe)), expected, "{}", probe);
            }
        }
    }
}
