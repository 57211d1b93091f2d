//! Finds fields in a JSON text, in one pass that builds no tree.

use std::cell::Cell;
use std::fmt;
use std::str::Split;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::values::refusal::Reason;

/// With some of serde_json's cargo features, its `Value` replaces an object that has such a name by
/// the JSON in that name's text.
const RESERVED_NAMES: &str = "$serde_json::private::";

/// Sets the value of each of `fields` that `text` has, given by its dotted path. `null` is no value.
///
/// # Errors
///
/// If a field or one of its parents is repeated, or a parser could read a value that is not found
/// here. serde_json refuses nesting of 128 levels.
pub(super) fn find<'a>(
    text: &[u8],
    fields: impl Iterator<Item = (&'a str, &'a Cell<Option<String>>)>,
) -> Result<(), Reason> {
    let wanted = fields.map(|(path, value)| Wanted { path: path.split('.'), value }).collect();
    let (mut json, reason) =
        (serde_json::Deserializer::from_slice(text), Cell::new(Reason::MalformedBody));
    let searched = Search { wanted, reason: &reason }.deserialize(&mut json);
    searched.and_then(|()| json.end()).map_err(|_| reason.get())
}

#[derive(Clone)]
struct Wanted<'a> {
    /// The names that lead from the current value to the field.
    path: Split<'a, char>,
    value: &'a Cell<Option<String>>,
}

impl Wanted<'_> {
    fn is_here(&self) -> bool {
        self.path.clone().next().is_none()
    }

    /// The same field, as seen from the member `name`; `None` if it is not in there.
    fn within(&self, name: &str) -> Option<Self> {
        let mut inner = self.clone();
        (inner.path.next() == Some(name)).then_some(inner)
    }
}

/// The search of one value. Even a value with nothing wanted is visited, because serde_json does not
/// limit the depth of one that it skips.
struct Search<'a, 'r> {
    wanted: Vec<Wanted<'a>>,
    /// What an error of the search stands for.
    reason: &'r Cell<Reason>,
}

impl Search<'_, '_> {
    fn found<E>(self, value: impl fmt::Display) -> Result<(), E> {
        let here = self.wanted.iter().filter(|wanted| wanted.is_here());
        here.for_each(|wanted| wanted.value.set(Some(value.to_string())));
        Ok(())
    }

    fn require<E: de::Error>(&self, holds: bool, reason: Reason) -> Result<(), E> {
        if holds {
            return Ok(());
        }
        self.reason.set(reason);
        Err(E::custom(reason.as_str()))
    }
}

impl<'de> DeserializeSeed<'de> for Search<'_, '_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Search<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, value: bool) -> Result<(), E> {
        self.found(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<(), E> {
        self.found(value)
    }

    fn visit_u64<E>(self, value: u64) -> Result<(), E> {
        self.found(value)
    }

    fn visit_f64<E>(self, value: f64) -> Result<(), E> {
        self.found(value)
    }

    fn visit_str<E>(self, value: &str) -> Result<(), E> {
        self.found(value)
    }

    /// Serde fills a struct from an array by position, so any item could be the field.
    fn visit_seq<S: SeqAccess<'de>>(self, mut items: S) -> Result<(), S::Error> {
        self.require(self.wanted.is_empty(), Reason::MalformedBody)?;
        while items.next_element_seed(Search { wanted: Vec::new(), ..self })?.is_some() {}
        Ok(())
    }

    fn visit_map<M: MapAccess<'de>>(self, mut members: M) -> Result<(), M::Error> {
        self.require(!self.wanted.iter().any(Wanted::is_here), Reason::MalformedBody)?;
        if self.wanted.is_empty() {
            // Most of a large body is passed over here, without a copy of each name.
            while members.next_key::<IgnoredAny>()?.is_some() {
                members.next_value_seed(Search { wanted: Vec::new(), ..self })?;
            }
            return Ok(());
        }
        let mut followed = Vec::new();
        while let Some(name) = members.next_key::<String>()? {
            self.require(!name.starts_with(RESERVED_NAMES), Reason::MalformedBody)?;
            let wanted: Vec<_> = self.wanted.iter().filter_map(|own| own.within(&name)).collect();
            if !wanted.is_empty() {
                self.require(!followed.contains(&name), Reason::AmbiguousKey)?;
                followed.push(name);
            }
            members.next_value_seed(Search { wanted, ..self })?;
        }
        Ok(())
    }
}
