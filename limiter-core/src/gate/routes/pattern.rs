//! Route patterns, such as `GET /products/{id}`.

use std::str::FromStr;

use super::template::{ANY_VALUE, Template, decode};
use crate::values::error::{ConfigError, require};

const MAX_SEGMENTS: usize = 32;
/// Each may match an empty segment, which doubles the ways in which a path can match.
const MAX_PARAMS: usize = 8;
#[rustfmt::skip]
const METHODS: [&str; 19] = [
    "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE", "QUERY",
    "PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT", "PURGE",
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Segment {
    Literal {
        written: String,
        decoded: Vec<u8>,
    },
    Param(String),
    /// Text and parameters in one segment.
    Mixed {
        written: Template,
        decoded: Template,
        names: Vec<String>,
    },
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
    /// A text that two patterns share if they differ only in spelling, or in the names of their parameters.
    pub(crate) fn identity(self) -> String {
        let segments = self.segments.iter().map(|segment| match segment {
            Segment::Literal { decoded, .. } => format!("{decoded:?}"),
            Segment::Param(_) => String::new(),
            Segment::Mixed { decoded, .. } => format!("{decoded:?}"),
        });
        format!("{:?}", (self.method, Vec::from_iter(segments), self.has_rest()))
    }

    fn push(&mut self, written: &str) -> Result<(), ConfigError> {
        require(!self.has_rest(), "", "`{*name}` must be the last segment")?;
        require(self.segments.len() < MAX_SEGMENTS, "", "has more than 32 segments")?;
        let unclear = || {
            let fix = "a segment is plain text, `{name}` for any one, `{*name}` for the rest, or \
                text with parameters such as `{name}.json`";
            ConfigError::new("", format_args!("cannot match `{written}`; {fix}"))
        };
        let mut parts = written.split('{');
        let (mut texts, mut names) = (Vec::from_iter(parts.next()), Vec::new());
        for part in parts {
            let (name, text) = part.split_once('}').ok_or_else(unclear)?;
            names.push(name.trim());
            texts.push(text);
        }
        if written.starts_with(':') || texts.iter().any(|text| text.contains(['}', '*'])) {
            return Err(unclear());
        }
        let is_whole = texts == ["", ""];
        let is_rest = is_whole && names[0].starts_with('*');
        if is_rest {
            names[0] = names[0].trim_start_matches('*');
        }
        for (at, name) in names.iter().enumerate() {
            if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c)) {
                return Err(unclear());
            }
            let is_new = self.position_of(name).is_none() && !names[..at].contains(name);
            require(is_new, "", format_args!("names `{name}` twice"))?;
        }
        let mut names: Vec<_> = names.into_iter().map(str::to_owned).collect();
        if is_rest {
            self.tail = Tail::Rest(names.pop());
            return Ok(());
        }
        let params = self.segments.iter().flat_map(Segment::names).count() + names.len();
        require(params <= MAX_PARAMS, "", "has more than 8 parameters")?;
        self.segments.push(match &texts[..] {
            _ if is_whole => Segment::Param(names.remove(0)),
            [prefix, separators @ .., suffix] => Segment::mixed(prefix, separators, suffix, names)?,
            _ => {
                let decoded = decode(written).into_owned().into_bytes();
                Segment::Literal { written: written.to_owned(), decoded }
            }
        });
        Ok(())
    }

    /// A path that matches the patterns which cover this one, and is spelled as this one is.
    pub(super) fn sample_path(&self) -> String {
        let path = self.text.trim_start_matches(|c| c != '/');
        let texts: Vec<_> = path.split(['{', '}']).step_by(2).collect();
        // A rest is deeper than any pattern, so that only wildcards match it.
        let depth = if self.has_rest() { MAX_SEGMENTS + 1 } else { 0 };
        texts.join(ANY_VALUE) + &format!("/{ANY_VALUE}").repeat(depth)
    }

    pub(super) fn has_rest(&self) -> bool {
        matches!(self.tail, Tail::Rest(_))
    }

    /// The index of the segment that the parameter `name` starts at.
    pub(crate) fn position_of(&self, name: &str) -> Option<usize> {
        let is_it = |segment: &Segment| segment.names().iter().any(|own| own == name);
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
            // A server that cuts a segment short at one of these would not see the suffix.
            (Segment::Mixed { written, .. }, Some(sent)) => {
                let is_cut = |c: char| c.is_control() || "/\\;?#".contains(c);
                written.fits(sent) && stays_put(sent) && !decode(sent).contains(is_cut)
            }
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
    fn mixed(
        prefix: &str,
        separators: &[&str],
        suffix: &str,
        names: Vec<String>,
    ) -> Result<Self, ConfigError> {
        let adjacent = "has two parameters in a row; put text between them, as in `{name}.{ext}`";
        require(separators.iter().all(|text| !text.is_empty()), "", adjacent)?;
        // Such text would decode differently with a value beside it, or pass for a value.
        let is_plain =
            |text: &&str| !decode(text).contains(['%', '{', char::REPLACEMENT_CHARACTER]);
        let odd = "text beside a parameter cannot hold `%`, `{` or part of a character; remove it";
        require(separators.iter().chain([&prefix, &suffix]).all(is_plain), "", odd)?;
        let template = |spell: fn(&str) -> String| Template {
            prefix: spell(prefix),
            separators: separators.iter().copied().map(spell).collect(),
            suffix: spell(suffix),
        };
        let decoded = template(|text| decode(text).into_owned());
        Ok(Self::Mixed { written: template(str::to_owned), decoded, names })
    }

    /// The names of its parameters.
    pub(super) fn names(&self) -> &[String] {
        match self {
            Self::Literal { .. } => &[],
            Self::Param(name) => std::slice::from_ref(name),
            Self::Mixed { names, .. } => names,
        }
    }

    /// Whether some segment fits both this and `template`.
    pub(super) fn overlaps(&self, template: &Template) -> bool {
        match self {
            Self::Literal { written, .. } => template.fits(&decode(written)),
            Self::Param(_) => true,
            Self::Mixed { decoded, .. } => decoded.overlaps(template),
        }
    }

    fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Param(_), _) => true,
            (Self::Literal { decoded: a, .. }, Self::Literal { decoded: b, .. }) => a == b,
            (Self::Mixed { decoded, .. }, Self::Literal { .. }) => other.overlaps(decoded),
            (Self::Mixed { decoded: a, .. }, Self::Mixed { decoded: b, .. }) => a.covers(b),
            (Self::Literal { .. }, _) | (Self::Mixed { .. }, Self::Param(_)) => false,
        }
    }
}
