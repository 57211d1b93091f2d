//! The error for a mistake in a file or a builder.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A mistake in the configuration: where it is and how to fix it.
///
/// `Debug` prints the same text as `Display`, so `?` in `main` gives a readable message. That text has only
/// the first four characters of an override's key.
#[derive(Clone, PartialEq, Eq)]
pub struct ConfigError {
    file: Option<PathBuf>,
    line: Option<usize>,
    field: String,
    message: String,
}

impl ConfigError {
    pub(crate) fn new(field: impl Display, message: impl Display) -> Self {
        Self { file: None, line: None, field: field.to_string(), message: message.to_string() }
    }

    /// An error for a `word` that is none of `known`, naming the nearest one.
    pub(crate) fn unknown<'a>(
        field: impl Display,
        kind: &str,
        word: &str,
        known: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        const MAX_LISTED: usize = 32;
        let known: Vec<_> = known.into_iter().collect();
        let short = word.chars().take(64).collect::<String>().to_lowercase();
        let distance = |name: &str| strsim::damerau_levenshtein(&short, &name.to_lowercase());
        let nearest = known.iter().min_by_key(|name| distance(name));
        let hint = match nearest {
            None => "none is defined".to_owned(),
            Some(name) if distance(name) <= name.len().div_ceil(3) => {
                format!("did you mean `{name}`?")
            }
            Some(_) => format!("use one of {}", known[..known.len().min(MAX_LISTED)].join(", ")),
        };
        // A URL in the wrong place may hold a password.
        let shown = word.split_once("://").map_or(word.to_owned(), |(s, _)| format!("{s}://..."));
        Self::new(field, format_args!("unknown {kind} `{}`; {hint}", shown.escape_debug()))
    }

    /// Puts the field inside `table`.
    pub(crate) fn within(mut self, table: impl Display) -> Self {
        self.field = match self.field.as_str() {
            "" => table.to_string(),
            field => format!("{table}.{field}"),
        };
        self
    }

    pub(crate) fn on_line(mut self, line: Option<usize>) -> Self {
        self.line = self.line.or(line);
        self
    }

    pub(crate) fn in_file(mut self, file: Option<&Path>) -> Self {
        self.file = file.map(Path::to_owned);
        self
    }

    /// The setting at fault, such as `limits.api.rate`. Empty if the whole input is.
    pub fn field(&self) -> &str {
        &self.field
    }

    /// The line of the file, from 1.
    pub fn line(&self) -> Option<usize> {
        self.line
    }
}

impl Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file) = &self.file {
            write!(f, "{}: ", file.display())?;
        }
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        if !self.field.is_empty() {
            write!(f, "{}: ", without_secret(&self.field))?;
        }
        f.write_str(&self.message)
    }
}

/// Cuts the key of an override in `field` to its start. It may be a credential, and errors are logged.
fn without_secret(field: &str) -> Cow<'_, str> {
    const SHOWN: usize = 4;
    let Some((limit, rest)) =
        field.strip_prefix("limits.").and_then(|own| own.split_once(".overrides."))
    else {
        return field.into();
    };
    let setting = rest.rfind('.').filter(|_| !rest.ends_with('"')).unwrap_or(rest.len());
    let (key, setting) = rest.split_at(setting);
    let key = key.trim_matches('"');
    match key.char_indices().nth(SHOWN) {
        Some((end, _)) => {
            format!("limits.{limit}.overrides.\"{}...\"{setting}", &key[..end]).into()
        }
        None => field.into(),
    }
}

impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl std::error::Error for ConfigError {}

/// Fails with `message` for `field` unless `holds`.
pub(crate) fn require(holds: bool, field: &str, message: impl Display) -> Result<(), ConfigError> {
    if holds { Ok(()) } else { Err(ConfigError::new(field, message)) }
}

const MAX_SPAN: Duration = Duration::from_secs(365 * 86_400);

/// Fails unless `span` is a usable timeout or window.
pub(crate) fn require_span(span: Duration, field: &str) -> Result<(), ConfigError> {
    let usable = (Duration::from_millis(1)..=MAX_SPAN).contains(&span);
    require(usable, field, "must be between 1ms and a year")
}

/// Fails unless `name` can go unescaped into a Redis key, a header, JSON and a metric label.
pub(crate) fn require_name(name: &str) -> Result<(), ConfigError> {
    let plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.".contains(&b));
    let message = "a name must be 1 to 64 ASCII letters, digits or any of _-.";
    require(plain && (1..=64).contains(&name.len()), "", message)
}

/// Whether `name` can be the name of a header.
pub(crate) fn is_token(name: &str) -> bool {
    let allowed = |b: u8| b.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&b);
    (1..=256).contains(&name.len()) && name.bytes().all(allowed)
}

/// The first few `entries` of a list that may be long, and the number of the others.
pub(crate) fn listing(entries: &[String], separator: &str) -> String {
    let (shown, rest) = entries.split_at(entries.len().min(8));
    let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    shown.join(separator) + &more
}

/// The path of `name` inside `table`, quoted as the file would need it.
pub(crate) fn field(table: &str, name: &str) -> String {
    let bare = name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_' || b == b'-');
    let dot = if table.is_empty() { "" } else { "." };
    if bare && !name.is_empty() {
        format!("{table}{dot}{name}")
    } else {
        format!("{table}{dot}{name:?}")
    }
}
