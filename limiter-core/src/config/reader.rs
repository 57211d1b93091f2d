//! Typed access to a tree of values that knows the field of each, and its line in TOML.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::time::Duration;

use super::tree::{Node, Value};
use crate::values::error::{ConfigError, field};
use crate::values::rate::{parse_duration, whole_number};

pub(super) type Result<T> = std::result::Result<T, ConfigError>;

/// The most bytes in a name. Every value carries the names above it, so a long one would make reading quadratic.
const MAX_NAME: usize = 1 << 10;

pub(super) const TWICE: &str = "is given twice; remove one";

pub(super) struct Document {
    root: Value,
    lines: RefCell<HashMap<String, usize>>,
}

impl Document {
    pub(super) fn new(root: Value) -> Self {
        Self { root, lines: RefCell::default() }
    }

    pub(super) fn root(&self) -> Item<'_> {
        Item { document: self, field: String::new(), line: None, value: &self.root }
    }

    /// The line of every field that was read.
    pub(super) fn into_lines(self) -> HashMap<String, usize> {
        self.lines.into_inner()
    }
}

/// Whether `typed` is `word`, whatever its letter case and its choice of `_`, `-` or space.
fn is_word(typed: &str, word: &str) -> bool {
    let plain = |b: u8| if b == b'-' || b == b' ' { b'_' } else { b.to_ascii_lowercase() };
    typed.trim().bytes().map(plain).eq(word.bytes().map(plain))
}

#[derive(Clone)]
pub(super) struct Item<'a> {
    document: &'a Document,
    field: String,
    line: Option<usize>,
    value: &'a Value,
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
        self.error(format_args!("expected {wanted}, found {}", self.value.kind()))
    }

    fn child(&self, name: &str, node: &'a Node) -> Self {
        let field = field(&self.field, name);
        if let Some(line) = node.line {
            self.document.lines.borrow_mut().entry(field.clone()).or_insert(line);
        }
        Self { document: self.document, field, line: node.line, value: &node.value }
    }

    pub(super) fn is_table(&self) -> bool {
        matches!(self.value, Value::Table(_))
    }

    fn is_given(&self) -> bool {
        !matches!(self.value, Value::Null)
    }

    fn entries(&self) -> Result<&'a [(String, Node)]> {
        if let Value::Table(entries) = self.value {
            Ok(entries)
        } else {
            Err(self.expected("a table"))
        }
    }

    /// Fails, with an `example`, unless this is a table.
    pub(super) fn require_table(&self, example: &str) -> Result<()> {
        if self.is_table() {
            Ok(())
        } else {
            Err(self.expected(&format!("a table such as {example}")))
        }
    }

    pub(super) fn table(&self, known: &[&'static str]) -> Result<Table<'a>> {
        let mut entries = HashMap::new();
        // An editor finds the schema of a JSON file under this key.
        for (typed, node) in
            self.entries()?.iter().filter(|(key, _)| !self.field.is_empty() || key != "$schema")
        {
            let name = known.iter().copied().find(|name| is_word(typed, name));
            let item = self.child(name.unwrap_or(typed), node);
            let unknown =
                || item.place(ConfigError::unknown("", "key", typed, known.iter().copied()));
            if entries.insert(name.ok_or_else(unknown)?, item.clone()).is_some() {
                return Err(item.error(TWICE));
            }
        }
        Ok(Table { item: self.clone(), entries })
    }

    /// A table whose keys are the user's own names.
    pub(super) fn named<T>(&self, read: impl Fn(&Self) -> Result<T>) -> Result<Vec<(String, T)>> {
        let (mut entries, mut seen) = (Vec::new(), HashSet::new());
        for (typed, node) in self.entries()? {
            let name = typed.trim();
            if name.len() > MAX_NAME {
                let error = ConfigError::new("", "a name or a pattern must be at most 1 KiB");
                return Err(self.place(error.on_line(node.line)));
            }
            let item = self.child(name, node);
            if !seen.insert(typed) {
                return Err(item.error(TWICE));
            } else if item.is_given() {
                entries.push((name.to_owned(), read(&item)?));
            }
        }
        Ok(entries)
    }

    /// Reads a list. A single value stands for a list of one.
    pub(super) fn list<T>(&self, read: impl Fn(&Self) -> Result<T>) -> Result<Vec<T>> {
        let Value::List(nodes) = self.value else { return Ok(vec![read(self)?]) };
        let item = |node: &'a Node| Self { line: node.line, value: &node.value, ..self.clone() };
        nodes.iter().map(|node| read(&item(node))).collect()
    }

    /// The text, untrimmed.
    pub(super) fn verbatim(&self) -> Result<&'a str> {
        if let Value::Text(text) = self.value {
            Ok(text)
        } else {
            Err(self.expected("text in quotes"))
        }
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
            Value::Integer(number) => Ok(number.to_string()),
            Value::Number(number) => Ok(number.clone()),
            _ => self.text(),
        }
    }

    pub(super) fn count(&self) -> Result<u64> {
        let count =
            self.scalar().ok().and_then(|n| whole_number(n.strip_suffix(".0").unwrap_or(&n)));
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
        if let Value::Flag(flag) = self.value { Some(*flag) } else { None }
    }

    pub(super) fn flag(&self) -> Result<bool> {
        let quoted = || self.choice(&[("true", true), ("false", false)]).ok();
        self.as_bool().or_else(quoted).ok_or_else(|| self.expected("true or false"))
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
        self.entries.get(key).filter(|item| item.is_given()).map(read).transpose()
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
