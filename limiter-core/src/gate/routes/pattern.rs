//! Route patterns, such as `GET /products/{id}`.

use std::borrow::Cow;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use crate::values::error::{ConfigError, require};

pub(super) const MAX_SEGMENTS: usize = 32;
/// Each may match an empty segment, which doubles the ways in which a path can match.
const MAX_PARAMS: usize = 8;
#[rustfmt::skip]
const METHODS: [&str; 19] = [
    "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE", "QUERY",
    "PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT", "PURGE",
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Segment {
    Literal { written: String, decoded: Vec<u8> },
    Param(String),
}

#[derive(Debug, Clone)]
pub(crate) struct Pattern {
    /// The tidied text: what logs show, and what `key = "route"` counts by.
    pub(crate) text: String,
    pub(crate) method: Option<&'static str>,
    pub(super) segments: Vec<Segment>,
    pub(super) tail: Tail,
}

/// What follows the last segment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Tail {
    Nothing,
    Slash,
    /// `{*name}`, or the whole pattern `*`, which has no name.
    Rest(Option<String>),
}

/// One segment as a handler sees it. Bytes that are not UTF-8 all reach it as one character.
#[inline]
pub(crate) fn decode(segment: &str) -> Cow<'_, str> {
    if segment.bytes().any(|byte| byte == b'%') {
        percent_decode_str(segment).decode_utf8_lossy()
    } else {
        segment.into()
    }
}

/// The method that `word` names, in any letter case.
pub(crate) fn method_named(word: &str) -> Result<&'static str, ConfigError> {
    let method = METHODS.into_iter().find(|method| method.eq_ignore_ascii_case(word));
    method.ok_or_else(|| ConfigError::unknown("", "method", word, METHODS))
}

impl FromStr for Pattern {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let text = text.trim();
        let (method, path) = match text.split_once(char::is_whitespace) {
            Some((word, path)) if !word.starts_with(['/', '*']) => {
                (Some(method_named(word)?), path.trim_start())
            }
            _ => (None, text),
        };
        let text = method.map_or(path.to_owned(), |method| format!("{method} {path}"));
        if path == "*" {
            return Ok(Self { text, method, segments: Vec::new(), tail: Tail::Rest(None) });
        }
        let shape = r#"write a pattern like "*", "/health" or "GET /products/{id}""#;
        require(path.starts_with('/'), "", format_args!("a path starts with `/`; {shape}"))?;
        require(
            !path.contains(['?', '#']),
            "",
            "a pattern matches the path only; remove the query",
        )?;
        require(!path.contains("//"), "", "has an empty segment; remove the repeated `/`")?;
        require(!path.contains(char::is_control), "", "has a control character")?;

        let tail = if path.ends_with('/') { Tail::Slash } else { Tail::Nothing };
        let mut pattern = Self { text, method, segments: Vec::new(), tail };
        for written in path.split('/').filter(|segment| !segment.is_empty()) {
            pattern.push(written)?;
        }
        Ok(pattern)
    }
}

impl Pattern {
    fn push(&mut self, written: &str) -> Result<(), ConfigError> {
        require(!self.has_rest(), "", "`{*name}` must be the last segment")?;
        require(self.segments.len() < MAX_SEGMENTS, "", "has more than 32 segments")?;
        let unclear = || {
            let fix = "a segment is plain text, `{name}` for any one, or `{*name}` for the rest";
            ConfigError::new("", format_args!("cannot match `{written}`; {fix}"))
        };
        let Some(inner) = written.strip_prefix('{').and_then(|s| s.strip_suffix('}')) else {
            if written.contains(['{', '}', '*']) || written.starts_with(':') {
                return Err(unclear());
            }
            let decoded = decode(written).into_owned().into_bytes();
            self.segments.push(Segment::Literal { written: written.to_owned(), decoded });
            return Ok(());
        };
        let (inner, name) = (inner.trim(), inner.trim().trim_start_matches('*'));
        if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '-') {
            return Err(unclear());
        }
        require(self.position_of(name).is_none(), "", format_args!("names `{name}` twice"))?;
        if inner.starts_with('*') {
            self.tail = Tail::Rest(Some(name.to_owned()));
        } else {
            let params = self.segments.iter().filter(|s| matches!(s, Segment::Param(_))).count();
            require(params < MAX_PARAMS, "", "has more than 8 parameters")?;
            self.segments.push(Segment::Param(name.to_owned()));
        }
        Ok(())
    }

    pub(super) fn has_rest(&self) -> bool {
        matches!(self.tail, Tail::Rest(_))
    }

    /// The index of the segment that the parameter `name` starts at.
    pub(crate) fn position_of(&self, name: &str) -> Option<usize> {
        let is_it = |segment: &Segment| matches!(segment, Segment::Param(own) if own == name);
        let is_rest = matches!(&self.tail, Tail::Rest(Some(own)) if own == name);
        self.segments.iter().position(is_it).or(is_rest.then_some(self.segments.len()))
    }

    /// Ranks patterns of one path, from the most specific method. GET also covers HEAD and CONNECT.
    pub(super) fn method_breadth(&self) -> u8 {
        match self.method {
            Some("GET") => 1,
            Some(_) => 0,
            None => 2,
        }
    }

    /// Whether every method that `other` takes, this takes too.
    pub(crate) fn covers_method(&self, other: &Self) -> bool {
        matches!((self.method, other.method), (None, _) | (Some("GET"), Some("HEAD" | "CONNECT")))
            || self.method == other.method
    }

    /// Whether some method is taken by both.
    pub(crate) fn shares_method(&self, other: &Self) -> bool {
        self.covers_method(other) || other.covers_method(self)
    }

    /// Whether `path` is spelled just as the pattern is, so that no router or proxy could take it
    /// for another route.
    pub(super) fn is_spelled_by(&self, path: &str) -> bool {
        let stays_put = |segment: &str| !decode(segment).split(['/', '\\', ';']).any(|s| s == "..");
        let mut segments = path.split('/').skip(1);
        let head_fits = self.segments.iter().all(|own| match (own, segments.next()) {
            (Segment::Literal { written, .. }, Some(sent)) => written == sent,
            (Segment::Param(_), Some(sent)) => !sent.is_empty() && stays_put(sent),
            (_, None) => false,
        });
        head_fits
            && match &self.tail {
                Tail::Nothing => segments.next().is_none(),
                Tail::Slash => segments.eq([""]),
                Tail::Rest(None) => true,
                Tail::Rest(Some(_)) => {
                    segments.next().is_some_and(|first| !first.is_empty() && stays_put(first))
                        && segments.all(stays_put)
                }
            }
    }

    /// Whether every path that matches `other` matches this.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let long_enough = if self.has_rest() {
            self.segments.len() <= other.segments.len()
        } else {
            self.segments.len() == other.segments.len() && !other.has_rest()
        };
        long_enough && self.segments.iter().zip(&other.segments).all(|(a, b)| a.covers(b))
    }
}

impl Segment {
    fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Param(_), _) => true,
            (Self::Literal { decoded: a, .. }, Self::Literal { decoded: b, .. }) => a == b,
            (Self::Literal { .. }, Self::Param(_)) => false,
        }
    }
}
