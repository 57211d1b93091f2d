//! The `[client]` and `[responses]` tables.

/// A family of response headers that tell a client its quota.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum QuotaHeaders {
    /// `X-RateLimit-Limit`, `-Remaining` and `-Reset`.
    XRateLimit,
    /// `RateLimit` and `RateLimit-Policy`, as in draft-ietf-httpapi-ratelimit-headers-12.
    IetfDraft12,
}

/// How the client is identified: the `[client]` table.
#[derive(Debug, Clone)]
#[must_use]
pub struct ClientConfig {
    pub(crate) trusted_proxies: Vec<String>,
    pub(crate) header: Option<String>,
    pub(crate) ipv6_prefix: u64,
    pub(crate) credential_headers: Vec<String>,
    pub(crate) deny: Vec<String>,
    pub(crate) except: Vec<String>,
}

impl ClientConfig {
    /// The client is the socket's peer, and no header is believed.
    pub fn new() -> Self {
        Self {
            trusted_proxies: Vec::new(),
            header: None,
            ipv6_prefix: 64,
            credential_headers: Vec::new(),
            deny: Vec::new(),
            except: Vec::new(),
        }
    }

    /// The peers whose forwarding header is believed: networks, single addresses, or `"unix"`.
    pub fn trusted_proxies(self, proxies: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { trusted_proxies: proxies.into_iter().map(Into::into).collect(), ..self }
    }

    /// The header that those proxies set: `x-forwarded-for` (the default), `forwarded`, or one that
    /// holds a single address, such as `cf-connecting-ip`.
    pub fn header(self, name: impl Into<String>) -> Self {
        Self { header: Some(name.into()), ..self }
    }

    /// Headers that keep a request from public stale copies, beside `authorization`, `cookie` and
    /// `x-api-key`.
    pub fn credential_headers(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { credential_headers: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Networks or addresses whose requests all get a 403, on every path and before any limit.
    pub fn deny(self, clients: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { deny: clients.into_iter().map(Into::into).collect(), ..self }
    }

    /// Networks or addresses to which no limit applies. Backends and shedding still do.
    pub fn except(self, clients: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { except: clients.into_iter().map(Into::into).collect(), ..self }
    }

    /// The leading bits of an IPv6 address that make one client. Default 64.
    pub fn ipv6_prefix(self, bits: u8) -> Self {
        Self { ipv6_prefix: bits.into(), ..self }
    }
}

impl Default for ClientConfig {
    fn default() -> Self {
        Self::new()
    }
}
