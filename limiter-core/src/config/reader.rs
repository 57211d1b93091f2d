//! Typed access to TOML that knows the field and the line of every value.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Display;
use std::time::Duration;

use toml::de::{DeTable, DeValue};

use crate::values::error::{ConfigError, field};
use crate::values::rate::{parse_duration, whole_number};

pub(super) type Result<T> = std::result::Result<T, ConfigError>;

/// The bytes of a name. Every value carries the names above it, so a long one would make reading quadratic.
const MAX_NAME: usize = 1 << 10;

pub(super) struct Document<'a> {
    root: DeValue<'a>,
    line_ends: Vec<usize>,
    lines: RefCell<HashMap<String, usize>>,
}

impl<'a> Document<'a> {
    pub(super) fn parse(text: &'a str) -> Result<Self> {
        let line_ends: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
        // Only the message is shown, since the line itself may hold a password.
        let root = DeTable::parse(text).map_err(|error| {
            let line = error.span().map(|span| line_at(&line_ends, span.start));
            let pasted = |c: char| (c.is_whitespace() && !c.is_ascii()) || "“”‘’".contains(c);
            let typed = line.and_then(|line| text.lines().nth(line - 1)).unwrap_or_default();
            let hint = if typed.contains(pasted) {
                "; the line has a no-break space or a curly quote, so retype it"
            } else {
                ""
            };
            ConfigError::new("", format_args!("not valid TOML: {}{hint}", error.message()))
                .on_line(line)
        })?;
        Ok(Self { root: DeValue::Table(root.into_inner()), line_ends, lines: RefCell::default() })
    }

    pub(super) fn root(&self) -> Item<'_> {
        Item { document: self, field: String::new(), line: None, value: &self.root }
    }

    /// The line of every field that was read.
    pub(super) fn into_lines(self) -> HashMap<String, usize> {
        self.lines.into_inner()
    }
}

fn line_at(line_ends: &[usize], offset: usize) -> usize {
    line_ends.partition_point(|end| *end < offset) + 1
}

/// Whether `typed` is `word`, whatever its letter case and its choice of `_`, `-` or space.
fn is_word(typed: &str, word: &str) -> bool {
    let plain = |b: u8| if b == b'-' || b == b' ' { b'_' } else { b.to_ascii_lowercase() };
    typed.trim().bytes().map(plain).eq(word.bytes().map(plain))
}

#[derive(Clone)]
pub(super) struct Item<'a> {
    document: &'a Document<'a>,
    field: String,
    line: Option<usize>,
    value: &'a DeValue<'a>,
}

/// A table whose keys are all known.
pub(super) struct Table<'a> {
    item: Item<'a>,
    entries: HashMap<&'static str, Item<'a>>,
}

impl<'a> Item<'a> {
    pub(super) fn place(&self, error: ConfigError) -> ConfigError {
        error.within(&self.field).on_line(self.line)
    }

    pub(super) fn error(&self, message: impl Display) -> ConfigError {
        self.place(ConfigError::new("", message))
    }

    fn expected(&self, wanted: &str) -> ConfigError {
        self.error(format_args!("expected {wanted}, found {}", self.value.type_str()))
    }

    fn child(&self, name: &str, offset: usize, value: &'a DeValue<'a>) -> Self {
        let (field, line) = (field(&self.field, name), line_at(&self.document.line_ends, offset));
        self.document.lines.borrow_mut().entry(field.clone()).or_insert(line);
        Self { document: self.document, field, line: Some(line), value }
    }

    pub(super) fn is_table(&self) -> bool {
        self.value.is_table()
    }

    pub(super) fn table(&self, known: &[&'static str]) -> Result<Table<'a>> {
        let mut entries = HashMap::new();
        for (key, value) in self.value.as_table().ok_or_else(|| self.expected("a table"))? {
            let typed = key.get_ref().as_ref();
            let name = known.iter().copied().find(|name| is_word(typed, name));
            let item = self.child(name.unwrap_or(typed), key.span().start, value.get_ref());
            let unknown =
                || item.place(ConfigError::unknown("", "key", typed, known.iter().copied()));
            if entries.insert(name.ok_or_else(unknown)?, item.clone()).is_some() {
                return Err(item.error("is given twice; remove one"));
            }
        }
        Ok(Table { item: self.clone(), entries })
    }

    /// A table whose keys are the user's own names.
    pub(super) fn named<T>(&self, read: impl Fn(&Self) -> Result<T>) -> Result<Vec<(String, T)>> {
        let table = self.value.as_table().ok_or_else(|| self.expected("a table"))?;
        let entries = table.iter().map(|(key, value)| {
            let name = key.get_ref().trim();
            if name.len() > MAX_NAME {
                let line = Some(line_at(&self.document.line_ends, key.span().start));
                let error = ConfigError::new("", "a name or a pattern must be at most 1 KiB");
                return Err(self.place(error.on_line(line)));
            }
            Ok((name.to_owned(), read(&self.child(name, key.span().start, value.get_ref()))?))
        });
        entries.collect()
    }

    /// Reads a list. A single value stands for a list of one.
    pub(super) fn list<T>(&self, read: impl Fn(&Self) -> Result<T>) -> Result<Vec<T>> {
        let Some(array) = self.value.as_array() else { return Ok(vec![read(self)?]) };
        let entries = array.iter().map(|value| {
            let line = Some(line_at(&self.document.line_ends, value.span().start));
            read(&Self { line, value: value.get_ref(), ..self.clone() })
        });
        entries.collect()
    }

    /// Text with its spaces.
    pub(super) fn verbatim(&self) -> Result<&'a str> {
        self.value.as_str().ok_or_else(|| self.expected("text in quotes"))
    }

    pub(super) fn text(&self) -> Result<String> {
        Ok(self.verbatim()?.trim().to_owned())
    }

    pub(super) fn texts(&self) -> Result<Vec<String>> {
        self.list(Self::text)
    }

    /// Text, or a number as it was typed, for a parser that has more to say about a bare number.
    pub(super) fn scalar(&self) -> Result<String> {
        match self.value {
            DeValue::Integer(number) => Ok(number.to_string()),
            DeValue::Float(number) => Ok(number.to_string()),
            _ => self.text(),
        }
    }

    pub(super) fn count(&self) -> Result<u64> {
        let count = match self.value {
            DeValue::Integer(number) => u64::from_str_radix(number.as_str(), number.radix()).ok(),
            _ => self.scalar().ok().and_then(|n| whole_number(n.strip_suffix(".0").unwrap_or(&n))),
        };
        count.ok_or_else(|| self.error("expected a whole number above zero, such as 100"))
    }

    pub(super) fn ratio(&self) -> Result<f64> {
        let ratio = self.scalar().ok().and_then(|text| text.parse().ok());
        ratio.ok_or_else(|| self.expected("a number such as 0.5"))
    }

    pub(super) fn duration(&self) -> Result<Duration> {
        parse_duration(&self.scalar()?).map_err(|error| self.place(error))
    }

    /// A `true` or `false` without quotes.
    pub(super) fn as_bool(&self) -> Option<bool> {
        self.value.as_bool()
    }

    pub(super) fn flag(&self) -> Result<bool> {
        let quoted = || self.choice(&[("true", true), ("false", false)]).ok();
        self.value.as_bool().or_else(quoted).ok_or_else(|| self.expected("true or false"))
    }

    pub(super) fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let typed = self.verbatim()?;
        let unknown = || ConfigError::unknown("", "value", typed, choices.iter().map(|c| c.0));
        let choice = choices.iter().find(|(word, _)| is_word(typed, word));
        choice.map(|(_, value)| *value).ok_or_else(|| self.place(unknown()))
    }
}

impl<'a> Table<'a> {
    pub(super) fn get<T>(
        &self,
        key: &str,
        read: impl FnOnce(&Item<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.entries.get(key).map(read).transpose()
    }

    pub(super) fn require<T>(
        &self,
        key: &str,
        read: impl FnOnce(&Item<'a>) -> Result<T>,
    ) -> Result<T> {
        let missing = || self.item.place(ConfigError::new(key, "is required; add it"));
        self.get(key, read)?.ok_or_else(missing)
    }

    /// Overwrites `setting` if the key is given.
    pub(super) fn set<T, V: Into<T>>(
        &self,
        key: &str,
        setting: &mut T,
        read: impl FnOnce(&Item<'a>) -> Result<V>,
    ) -> Result<()> {
        if let Some(value) = self.get(key, read)? {
            *setting = value.into();
        }
        Ok(())
    }
}
