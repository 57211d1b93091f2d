//! A configuration's values in no format's terms. TOML or any serde format fills the tree that the
//! reader reads, and the writer fills one for any serde format.

use std::cell::Cell;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::ser::{self, Serialize, Serializer};
use toml::de::{DeTable, DeValue};

use crate::values::error::{ConfigError, field};

/// Twice the depth of the deepest setting.
const MAX_DEPTH: usize = 16;
/// The most that is read from one deserializer, as a short YAML document can expand without end.
const MAX_BYTES: usize = 16 << 20;
/// What each value counts towards [`MAX_BYTES`], beside its text.
const BYTES_PER_VALUE: usize = 16;
/// serde_json's feature `arbitrary_precision` hands a number over as a map with this one key.
const JSON_NUMBER: &str = "$serde_json::private::Number";

pub(super) struct Node {
    /// The line of its key, or its own in a list. Only TOML has lines.
    pub(super) line: Option<usize>,
    pub(super) value: Value,
}

pub(super) enum Value {
    Null,
    Flag(bool),
    Integer(i64),
    /// Any other number, as it was typed.
    Number(String),
    Text(String),
    List(Vec<Node>),
    /// A key may come twice, which the reader refuses.
    Table(Vec<(String, Node)>),
    /// A value of a kind that no setting takes, such as a date, with the name of that kind.
    Other(&'static str),
}

impl From<Value> for Node {
    fn from(value: Value) -> Self {
        Self { line: None, value }
    }
}

impl Value {
    pub(super) fn kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Flag(_) => "boolean",
            Self::Integer(_) => "integer",
            Self::Number(_) => "float",
            Self::Text(_) => "string",
            Self::List(_) => "array",
            Self::Table(_) => "table",
            Self::Other(kind) => kind,
        }
    }

    pub(super) fn whole(number: impl TryInto<i64> + fmt::Display + Copy) -> Self {
        number.try_into().map_or_else(|_| Self::Number(number.to_string()), Self::Integer)
    }

    pub(super) fn from_toml(text: &str) -> Result<Self, ConfigError> {
        let line_ends: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
        let line_at = |offset| line_ends.partition_point(|end| *end < offset) + 1;
        // Only the message is shown, since the line itself may hold a password.
        let root = DeTable::parse(text).map_err(|error| {
            let line = error.span().map(|span| line_at(span.start));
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
        Ok(Self::of_toml(&DeValue::Table(root.into_inner()), &line_at, 0))
    }

    fn of_toml(value: &DeValue<'_>, line_at: &dyn Fn(usize) -> usize, depth: usize) -> Self {
        let node = |offset, value| Node {
            line: Some(line_at(offset)),
            value: Self::of_toml(value, line_at, depth + 1),
        };
        match value {
            DeValue::Boolean(flag) => Self::Flag(*flag),
            DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
                .map_or_else(|_| Self::Number(number.to_string()), Self::Integer),
            DeValue::Float(number) => Self::Number(number.to_string()),
            DeValue::String(text) => Self::Text(text.to_string()),
            DeValue::Array(list) if depth < MAX_DEPTH => {
                Self::List(list.iter().map(|own| node(own.span().start, own.get_ref())).collect())
            }
            DeValue::Table(table) if depth < MAX_DEPTH => {
                let entries = table.iter().map(|(key, value)| {
                    (key.get_ref().to_string(), node(key.span().start, value.get_ref()))
                });
                Self::Table(entries.collect())
            }
            other => Self::Other(other.type_str()),
        }
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Seed { bytes_left: &Cell::new(MAX_BYTES), depth: 0, place: None }.deserialize(from)
    }
}

/// Reads one value from a deserializer.
#[derive(Clone, Copy)]
struct Seed<'a> {
    bytes_left: &'a Cell<usize>,
    depth: usize,
    /// The table that the value is in, and its key there.
    place: Option<(&'a Seed<'a>, &'a str)>,
}

impl Seed<'_> {
    fn field(&self) -> String {
        self.place.map_or(String::new(), |(table, key)| field(&table.field(), key))
    }

    fn error<E: de::Error>(&self, message: impl fmt::Display) -> E {
        E::custom(ConfigError::new(self.field(), message))
    }

    fn spend<E: de::Error>(&self, bytes: usize) -> Result<(), E> {
        let left = self.bytes_left.get().checked_sub(bytes);
        let large = "the configuration must be at most 16 MiB; shorten its lists";
        left.map(|left| self.bytes_left.set(left)).ok_or_else(|| self.error(large))
    }

    fn deeper(&self) -> Self {
        Self { depth: self.depth + 1, ..*self }
    }
}

impl<'de> DeserializeSeed<'de> for Seed<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        if self.depth > MAX_DEPTH {
            return Err(self.error("is nested more than 16 deep, which no setting is; remove it"));
        }
        self.spend(BYTES_PER_VALUE)?;
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Seed<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "text, a number, true or false, a list or a table at `{}`", self.field())
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_some<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        self.deeper().deserialize(from)
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        self.deeper().deserialize(from)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(Value::Flag(flag))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(Value::Integer(number))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(Value::whole(number))
    }

    fn visit_i128<E>(self, number: i128) -> Result<Value, E> {
        Ok(Value::whole(number))
    }

    fn visit_u128<E>(self, number: u128) -> Result<Value, E> {
        Ok(Value::whole(number))
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Value, E> {
        let text = number.to_string();
        self.spend(text.len()).map(|()| Value::Number(text))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        self.spend(text.len()).map(|()| Value::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let mut nodes = Vec::new();
        while let Some(value) = list.next_element_seed(self.deeper())? {
            nodes.push(value.into());
        }
        Ok(Value::List(nodes))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(key) = map.next_key_seed(self.deeper())? {
            let key = match key {
                Value::Text(key) | Value::Number(key) => key,
                Value::Integer(key) => key.to_string(),
                other => {
                    let found = other.kind();
                    return Err(self.error(format_args!("a key is read as {found}; quote it")));
                }
            };
            match map.next_value_seed(Seed { place: Some((&self, &key)), ..self.deeper() })? {
                Value::Text(number) if key == JSON_NUMBER => return Ok(Value::Number(number)),
                value => entries.push((key, value.into())),
            }
        }
        Ok(Value::Table(entries))
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null | Self::Other(_) => to.serialize_none(),
            Self::Flag(flag) => to.serialize_bool(*flag),
            Self::Integer(number) => to.serialize_i64(*number),
            Self::Number(text) => match text.parse() {
                Ok(whole) => to.serialize_u64(whole),
                Err(_) => to.serialize_f64(text.parse().map_err(ser::Error::custom)?),
            },
            Self::Text(text) => to.serialize_str(text),
            Self::List(nodes) => to.collect_seq(nodes.iter().map(|node| &node.value)),
            Self::Table(entries) => {
                to.collect_map(entries.iter().map(|(key, node)| (key, &node.value)))
            }
        }
    }
}
