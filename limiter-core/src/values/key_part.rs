//! What a request's key is made of.

use std::fmt;
use std::str::FromStr;

use super::error::{ConfigError, require};

/// One part of a limit's `key`, or of a backend's `share_by`. A part that a request lacks is replaced
/// by the client's address.
///
/// A client can invent header, query and cookie values, so pair such a limit with one by address.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyPart {
    /// The client's address.
    Ip,
    /// Nothing: one bucket for everyone.
    Global,
    /// The user of the request's [`Identity`](crate::Identity).
    User,
    /// The most specific pattern that matches.
    Route,
    /// The host that the request is for, in one spelling and without its port.
    Host,
    /// The value of this header.
    Header(String),
    /// The value of this query parameter.
    Query(String),
    /// The value of this cookie.
    Cookie(String),
    /// The value of this `{parameter}` of the route's pattern.
    Param(String),
    /// This field of a JSON body, such as `email` or `user.email`, trimmed and case-folded.
    Json(String),
    /// This field of a form body, trimmed and case-folded.
    Form(String),
    /// The result of the closure of this name: see [`GateBuilder::key_fn`](crate::GateBuilder::key_fn).
    Custom(String),
}

/// A kind of body in which the gate can find fields.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum BodyFormat {
    Json,
    Form,
}

impl KeyPart {
    pub(crate) fn is_in_body(&self) -> bool {
        self.body_field().is_some()
    }

    /// The format and the field's name, for a part that is in the body.
    #[inline]
    pub(crate) fn body_field(&self) -> Option<(BodyFormat, &str)> {
        match self {
            Self::Json(name) => Some((BodyFormat::Json, name)),
            Self::Form(name) => Some((BodyFormat::Form, name)),
            _ => None,
        }
    }
}

impl FromStr for KeyPart {
    type Err = ConfigError;

    /// Reads the file's form, such as `user` or `header:x-api-key`.
    fn from_str(text: &str) -> Result<Self, ConfigError> {
        const KINDS: [&str; 12] = [
            "ip", "global", "user", "route", "host", "header", "query", "cookie", "param", "json",
            "form", "custom",
        ];
        let (kind, name) = text.split_once(':').unwrap_or((text, ""));
        let (kind, name) = (kind.trim().to_ascii_lowercase(), name.trim());
        let plain = |part| {
            require(name.is_empty(), "", format_args!("`{kind}` takes no name")).map(|()| part)
        };
        let named = |part: fn(String) -> Self| {
            require(!name.is_empty(), "", format_args!("needs a name: `{kind}:NAME`"))?;
            Ok(part(name.to_owned()))
        };
        match kind.as_str() {
            "ip" => plain(Self::Ip),
            "global" => plain(Self::Global),
            "user" => plain(Self::User),
            "route" => plain(Self::Route),
            "host" => plain(Self::Host),
            "header" => named(Self::Header),
            "query" => named(Self::Query),
            "cookie" => named(Self::Cookie),
            "param" => named(Self::Param),
            "json" => named(Self::Json),
            "form" => named(Self::Form),
            "custom" => named(Self::Custom),
            _ => Err(ConfigError::unknown("", "kind of key", &kind, KINDS)),
        }
    }
}

impl fmt::Display for KeyPart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip => f.write_str("ip"),
            Self::Global => f.write_str("global"),
            Self::User => f.write_str("user"),
            Self::Route => f.write_str("route"),
            Self::Host => f.write_str("host"),
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Query(name) => write!(f, "query:{name}"),
            Self::Cookie(name) => write!(f, "cookie:{name}"),
            Self::Param(name) => write!(f, "param:{name}"),
            Self::Json(name) => write!(f, "json:{name}"),
            Self::Form(name) => write!(f, "form:{name}"),
            Self::Custom(name) => write!(f, "custom:{name}"),
        }
    }
}
