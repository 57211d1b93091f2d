//! Loopback ports that stay ours while nothing listens on them.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;

/// Below the range that systems hand out for port 0 and for outgoing connections, so neither takes
/// the port of a stopped server. That also holds for a cluster's bus port, which is 10,000 higher.
const PORTS: Range<u16> = 10_000..20_000;

/// How many ports to try before concluding that the port is not the problem.
pub(crate) const ATTEMPTS: usize = 20;

/// A claim on a TCP port, honoured by every test process: it holds the UDP port of the same number.
///
/// An unrelated program may still be listening there, so whoever binds it must be ready to claim
/// another.
#[derive(Debug)]
pub(crate) struct Port {
    addr: SocketAddr,
    _claim: UdpSocket,
}

impl Port {
    pub(crate) fn claim() -> Self {
        let try_one = |_| {
            let addr = SocketAddr::from((Ipv4Addr::LOCALHOST, fastrand::u16(PORTS)));
            UdpSocket::bind(addr).ok().map(|claim| Self { addr, _claim: claim })
        };
        (0..ATTEMPTS).find_map(try_one).expect("no free loopback port")
    }

    /// The same port number on another loopback address.
    pub(crate) fn on(self, ip: Ipv4Addr) -> Self {
        assert!(ip.is_loopback(), "{ip} is not a loopback address");
        Self { addr: (ip, self.addr.port()).into(), ..self }
    }

    pub(crate) fn addr(&self) -> SocketAddr {
        self.addr
    }

    pub(crate) fn redis_url(&self) -> String {
        format!("redis://{}", self.addr)
    }
}
