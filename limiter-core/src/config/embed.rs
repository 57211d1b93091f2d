//! A configuration inside an app's own settings, through serde, and its schema for editors.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::fields::Write;
use super::file::settings;
use super::model::Config;
use super::reader::Document;
use super::tree::Value;

impl Config {
    /// A JSON Schema (draft 7) of the file, for editors. It has the usual spelling of each key and
    /// value, and building a gate checks more than it can say.
    pub fn json_schema() -> &'static str {
        include_str!("../../limits.schema.json")
    }
}

/// Reads the file's form from any self-describing format. A null counts as a key that is not given.
///
/// As with a file, an error names its field, and the rest is checked when a gate is built.
impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let file = match Value::deserialize(from)? {
            Value::Null => Default::default(),
            root => settings(&Document::new(root).root()).map_err(de::Error::custom)?,
        };
        Ok(Self { file, ..Self::default() })
    }
}

/// Writes the file's form, with what code has set laid over what was read. A password in a store's URL
/// is written as it was given.
///
/// It fails for what a file cannot say: a name that is defined twice, or a fallback that has headers or
/// a body that is not UTF-8.
impl Serialize for Config {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.settings().write().map_err(ser::Error::custom)?.serialize(to)
    }
}
