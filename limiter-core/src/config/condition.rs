//! A limit's `when` and `unless`.

use std::fmt;

use crate::values::error::field;

/// Tests of a request that must all hold, for [`Limit::when`](crate::Limit::when) and
/// [`Limit::unless`](crate::Limit::unless).
///
/// Each test takes `true` for present, `false` for absent, a value, or a list of values. Where
/// a request can be read in two ways, as with a repeated or an empty value, the limit applies.
///
/// ```
/// use limiter_core::{Condition, Limit};
///
/// let paging = Limit::token_bucket("300/15min")
///     .when(Condition::new().method("GET").query("max_id", true))
///     .unless(Condition::new().plan(["pro", "staff"]));
/// ```
#[derive(Default, Clone)]
#[must_use]
pub struct Condition {
    pub(crate) tests: Vec<(Attribute, Expected)>,
}

/// Leaves out the expected values, which may be credentials.
impl fmt::Debug for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let attributes = Vec::from_iter(self.tests.iter().map(|(own, _)| own.to_string()));
        f.debug_tuple("Condition").field(&attributes).finish_non_exhaustive()
    }
}

/// What a test of a [`Condition`] asks for. It converts from a `bool`, text, or a list of texts.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Expected {
    /// Any value.
    Present,
    /// No value.
    Absent,
    /// One of these values.
    OneOf(Vec<String>),
}

/// The part of a request that a test reads.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Attribute {
    User,
    Plan,
    Method,
    Host,
    Ip,
    Header(String),
    Query(String),
    Cookie(String),
    Param(String),
}

impl Condition {
    /// A condition without tests. It needs at least one.
    pub fn new() -> Self {
        Self::default()
    }

    fn test(mut self, attribute: Attribute, expected: impl Into<Expected>) -> Self {
        self.tests.push((attribute, expected.into()));
        self
    }

    /// Tests the user of the request's [`Identity`](crate::Identity).
    pub fn user(self, expected: impl Into<Expected>) -> Self {
        self.test(Attribute::User, expected)
    }

    /// Tests the plan of the request's [`Identity`](crate::Identity).
    pub fn plan(self, expected: impl Into<Expected>) -> Self {
        self.test(Attribute::Plan, expected)
    }

    /// Tests the method. `GET` includes `HEAD`, as in a route.
    pub fn method(self, expected: impl Into<Expected>) -> Self {
        self.test(Attribute::Method, expected)
    }

    /// Tests the host, without its port.
    pub fn host(self, expected: impl Into<Expected>) -> Self {
        self.test(Attribute::Host, expected)
    }

    /// Tests the client's address against addresses and networks.
    pub fn ip(self, expected: impl Into<Expected>) -> Self {
        self.test(Attribute::Ip, expected)
    }

    /// Tests the header `name`.
    pub fn header(self, name: impl Into<String>, expected: impl Into<Expected>) -> Self {
        self.test(Attribute::Header(name.into()), expected)
    }

    /// Tests the field `name` of the query string.
    pub fn query(self, name: impl Into<String>, expected: impl Into<Expected>) -> Self {
        self.test(Attribute::Query(name.into()), expected)
    }

    /// Tests the cookie `name`.
    pub fn cookie(self, name: impl Into<String>, expected: impl Into<Expected>) -> Self {
        self.test(Attribute::Cookie(name.into()), expected)
    }

    /// Tests the parameter `{name}` of the route.
    pub fn param(self, name: impl Into<String>, expected: impl Into<Expected>) -> Self {
        self.test(Attribute::Param(name.into()), expected)
    }
}

impl From<bool> for Expected {
    fn from(is_present: bool) -> Self {
        if is_present { Self::Present } else { Self::Absent }
    }
}

impl From<&str> for Expected {
    fn from(value: &str) -> Self {
        [value].into()
    }
}

impl From<String> for Expected {
    fn from(value: String) -> Self {
        [value].into()
    }
}

impl<T: Into<String>, const N: usize> From<[T; N]> for Expected {
    fn from(values: [T; N]) -> Self {
        Vec::from(values).into()
    }
}

impl<T: Into<String>> From<Vec<T>> for Expected {
    fn from(values: Vec<T>) -> Self {
        Self::OneOf(values.into_iter().map(Into::into).collect())
    }
}

impl Attribute {
    /// Its key in the file, and the name under that key if it has one.
    pub(crate) fn key(&self) -> (&'static str, Option<&str>) {
        match self {
            Self::User => ("user", None),
            Self::Plan => ("plan", None),
            Self::Method => ("method", None),
            Self::Host => ("host", None),
            Self::Ip => ("ip", None),
            Self::Header(name) => ("header", Some(name)),
            Self::Query(name) => ("query", Some(name)),
            Self::Cookie(name) => ("cookie", Some(name)),
            Self::Param(name) => ("param", Some(name)),
        }
    }
}

impl fmt::Display for Attribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.key() {
            (key, None) => f.write_str(key),
            (key, Some(name)) => f.write_str(&field(key, name)),
        }
    }
}
