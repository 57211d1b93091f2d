//! A segment that mixes text and parameters, such as `sign_in.{format}` or `{name}.{ext}`.
//!
//! axum takes one parameter after a prefix, which may be empty if a slash follows. actix takes any
//! number, none of them empty, and gives each as much as it can, starting with the first.

use std::borrow::Cow;
use std::cmp::Reverse;

use percent_encoding::percent_decode_str;
use smallvec::SmallVec;

/// Stands for a parameter's value. It is one character, and no template has it in its text.
pub(super) const ANY_VALUE: &str = "{";

/// The text of a segment, around and between its parameters.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Template {
    pub(super) prefix: String,
    /// None of these is empty.
    pub(super) separators: Vec<String>,
    pub(super) suffix: String,
}

/// One segment of a request's path, as routers read it.
pub(super) struct Sent<'p> {
    decoded: Cow<'p, str>,
    /// What actix matches, if that differs: it leaves `%25`, `%2B` and `%2F` encoded.
    half_decoded: Option<String>,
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

impl<'p> Sent<'p> {
    pub(super) fn new(segment: &'p str) -> Self {
        let decoded = decode(segment);
        let is_kept = |at: &usize| {
            matches!(segment.as_bytes()[at + 1..], [b'2', b'5' | b'B' | b'b' | b'F' | b'f', ..])
        };
        let (mut half_decoded, mut done) = (None::<String>, 0);
        if matches!(decoded, Cow::Owned(_)) {
            for at in segment.match_indices('%').map(|(at, _)| at).filter(is_kept) {
                let pieces = [&*decode(&segment[done..at]), &segment[at..at + 3]];
                half_decoded.get_or_insert_default().extend(pieces);
                done = at + 3;
            }
        }
        half_decoded.iter_mut().for_each(|text| text.push_str(&decode(&segment[done..])));
        Self { decoded, half_decoded }
    }
}

impl Template {
    /// The values of the parameters in `text`, from the last to the first. Each separator is searched
    /// for once, from where the one after it was found, so the time is linear.
    fn split<'t>(&self, text: &'t str) -> Option<SmallVec<[&'t str; 4]>> {
        let mut rest = text.strip_prefix(&*self.prefix)?.strip_suffix(&*self.suffix)?;
        let mut values = SmallVec::new();
        for separator in self.separators.iter().rev() {
            let (last_char, _) = rest.char_indices().next_back()?;
            let at = rest[..last_char].rfind(&**separator)?;
            values.push(&rest[at + separator.len()..]);
            rest = &rest[..at];
        }
        values.push(rest);
        (!rest.is_empty()).then_some(values)
    }

    /// Whether `text` has this form, with no parameter empty.
    pub(super) fn fits(&self, text: &str) -> bool {
        self.split(text).is_some()
    }

    /// Whether some router would take `sent` for this segment.
    pub(super) fn matches(&self, sent: &Sent<'_>, is_before_slash: bool) -> bool {
        let may_be_empty = is_before_slash && self.separators.is_empty() && self.suffix.is_empty();
        self.fits(&sent.decoded)
            || sent.half_decoded.as_ref().is_some_and(|text| self.fits(text))
            || (may_be_empty && sent.decoded == self.prefix)
    }

    /// The decoded value of the parameter with this `index`; `None` if it is empty.
    pub(super) fn value<'p>(&self, sent: Sent<'p>, index: usize) -> Option<Cow<'p, str>> {
        let from_last = self.separators.len().checked_sub(index)?;
        if let Some(values) = sent.half_decoded.as_ref().and_then(|text| self.split(text)) {
            return Some(decode(values[from_last]).into_owned().into());
        }
        Some(match sent.decoded {
            Cow::Borrowed(text) => self.split(text)?[from_last].into(),
            Cow::Owned(text) => self.split(&text)?[from_last].to_owned().into(),
        })
    }

    fn pieces(&self) -> impl Iterator<Item = &str> {
        [&self.prefix].into_iter().chain(&self.separators).chain([&self.suffix]).map(|s| &**s)
    }

    /// Whether every segment that fits `other` fits this.
    pub(super) fn covers(&self, other: &Self) -> bool {
        self.fits(&other.pieces().collect::<Vec<_>>().join(ANY_VALUE))
    }

    /// Whether some segment fits both. Parameters can take in any separators, so only the ends count.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        (self.prefix.starts_with(&other.prefix) || other.prefix.starts_with(&self.prefix))
            && (self.suffix.ends_with(&other.suffix) || other.suffix.ends_with(&self.suffix))
    }

    /// Orders templates from the most specific: more text, then a longer prefix.
    pub(super) fn rank(&self) -> impl Ord + use<'_> {
        (Reverse((self.pieces().map(str::len).sum::<usize>(), self.prefix.len())), self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn template() -> impl Strategy<Value = Template> {
        ("[aé]{0,2}", vec("[aé]{1,2}", 0..3), "[aé]{0,2}")
            .prop_map(|(prefix, separators, suffix)| Template { prefix, separators, suffix })
    }

    /// What a regular expression with a greedy `.+` between the `pieces` captures.
    fn backtrack<'t>(pieces: &[&str], text: &'t str) -> Option<Vec<&'t str>> {
        let rest = text.strip_prefix(pieces[0])?;
        if pieces.len() == 1 {
            return rest.is_empty().then(Vec::new);
        }
        (1..=rest.len()).rev().find_map(|end| {
            let (value, rest) = rest.split_at_checked(end)?;
            Some([backtrack(&pieces[1..], rest)?, vec![value]].concat())
        })
    }

    proptest! {
        #[test]
        fn a_segment_is_split_as_a_greedy_expression_splits_it(
            own in template(),
            other in template(),
            texts in vec("[aéx]{0,10}|[aé]{0,10}", 32),
        ) {
            for text in &texts {
                let expected = backtrack(&own.pieces().collect::<Vec<_>>(), text);
                prop_assert_eq!(own.split(text).map(|values| values.to_vec()), expected);
                if other.fits(text) {
                    prop_assert!(!own.fits(text) || own.overlaps(&other));
                    prop_assert!(own.fits(text) || !own.covers(&other));
                }
            }
            prop_assert!(!own.covers(&other) || other.rank() <= own.rank());
        }
    }
}
