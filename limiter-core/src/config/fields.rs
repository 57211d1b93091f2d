//! Builds the tables that a configuration is written as.

use std::collections::HashSet;
use std::time::Duration;

use super::reader::{Result, TWICE};
use super::tree::{Node, Value};
use super::words::Choices;
use crate::values::error::{ConfigError, field, require};
use crate::values::key_part::KeyPart;
use crate::values::rate::Span;

/// A setting as the file has it. [`Value::Null`] stands for one that is not set.
pub(super) trait Write {
    fn write(&self) -> Result<Value>;
}

/// A table that is being written. It keeps the first error, with its field.
pub(super) struct Fields(Result<Vec<(String, Node)>>);

impl Fields {
    pub(super) fn new() -> Self {
        Self(Ok(Vec::new()))
    }

    pub(super) fn put(self, key: &str, value: Result<Value>) -> Self {
        Self(self.0.and_then(|mut entries| {
            match value.map_err(|error| error.within(field("", key)))? {
                Value::Null => {}
                value => entries.push((key.to_owned(), value.into())),
            }
            Ok(entries)
        }))
    }

    pub(super) fn set(self, key: &str, setting: &(impl Write + ?Sized)) -> Self {
        self.put(key, setting.write())
    }

    /// Writes `setting` unless it has its `default`.
    pub(super) fn changed<T: Write + PartialEq>(self, key: &str, setting: &T, default: &T) -> Self {
        if setting == default { self } else { self.set(key, setting) }
    }

    /// Writes a table of the user's own names, unless it is empty.
    pub(super) fn named(self, key: &str, entries: &[(impl AsRef<str>, impl Write)]) -> Self {
        let table =
            entries.iter().fold(Self::new(), |all, (name, own)| all.set(name.as_ref(), own));
        self.put(key, table.unless_empty())
    }

    /// Fails if a key is there twice, as most formats would keep only one.
    pub(super) fn finish(self) -> Result<Value> {
        let (entries, mut seen) = (self.0?, HashSet::new());
        if let Some((key, _)) = entries.iter().find(|(key, _)| !seen.insert(key)) {
            return Err(ConfigError::new(field("", key), TWICE));
        }
        Ok(Value::Table(entries))
    }

    pub(super) fn unless_empty(self) -> Result<Value> {
        if self.0.as_ref().is_ok_and(Vec::is_empty) { Ok(Value::Null) } else { self.finish() }
    }
}

/// The word for `choice`.
pub(super) fn word<T: PartialEq>(choices: Choices<T>, choice: &T) -> Result<Value> {
    let word = choices.iter().find(|(_, own)| own == choice);
    word.ok_or_else(|| ConfigError::new("", "a file has no word for this value"))?.0.write()
}

impl<T: Write + ?Sized> Write for &T {
    fn write(&self) -> Result<Value> {
        T::write(self)
    }
}

impl<T: Write> Write for Option<T> {
    fn write(&self) -> Result<Value> {
        self.as_ref().map_or(Ok(Value::Null), T::write)
    }
}

impl<T: Write> Write for Vec<T> {
    fn write(&self) -> Result<Value> {
        self.iter().map(|own| own.write().map(Node::from)).collect::<Result<_>>().map(Value::List)
    }
}

impl Write for bool {
    fn write(&self) -> Result<Value> {
        Ok(Value::Flag(*self))
    }
}

impl Write for u64 {
    fn write(&self) -> Result<Value> {
        Ok(Value::whole(*self))
    }
}

impl Write for f64 {
    fn write(&self) -> Result<Value> {
        // JSON would write null, which reads as the default.
        require(self.is_finite(), "", "must be a number such as 0.5")?;
        Ok(Value::Number(self.to_string()))
    }
}

impl Write for str {
    fn write(&self) -> Result<Value> {
        Ok(Value::Text(self.to_owned()))
    }
}

impl Write for String {
    fn write(&self) -> Result<Value> {
        self.as_str().write()
    }
}

impl Write for [u8] {
    fn write(&self) -> Result<Value> {
        let binary = |_| ConfigError::new("", "a file can hold only UTF-8; set this in code");
        str::from_utf8(self).map_err(binary)?.write()
    }
}

impl Write for Duration {
    fn write(&self) -> Result<Value> {
        Span(*self).to_string().write()
    }
}

impl Write for KeyPart {
    fn write(&self) -> Result<Value> {
        self.to_string().write()
    }
}
