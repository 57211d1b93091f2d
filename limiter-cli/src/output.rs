//! What a command prints. Text from strangers must not act on a terminal.

use comfy_table::{CellAlignment, Table, presets};
use serde_json::Value;

pub(crate) struct Output {
    pub(crate) json: Value,
    pub(crate) text: String,
}

/// `value` as indented JSON, with escapes for the characters that a terminal would act on.
pub(crate) fn to_json(value: &Value) -> String {
    let escaped = |c: char| {
        if c != '\n' && is_active(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() }
    };
    format!("{value:#}").chars().map(escaped).collect()
}

/// Whether a terminal would act on `c`: a control character, or one that reorders or hides text.
fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}')
}

/// `text` on one line, with such characters written as escapes.
pub(crate) fn plain(text: &str) -> String {
    text.chars()
        .map(|c| if is_active(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}

/// A JSON value as [`plain`] text; a dash for none.
pub(crate) fn cell(value: &Value) -> String {
    match value {
        Value::String(text) => plain(text),
        Value::Null => "-".into(),
        Value::Bool(yes) => if *yes { "yes" } else { "no" }.into(),
        Value::Array(items) if items.is_empty() => "-".into(),
        Value::Array(items) => Vec::from_iter(items.iter().map(cell)).join(", "),
        other => plain(&other.to_string()),
    }
}

/// A row for each of `items`. A column is its heading and the JSON pointer to its value.
pub(crate) fn table(items: &Value, columns: &[(&str, &str)]) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(columns.iter().map(|(heading, _)| heading));
    let value = |item: &Value, pointer| item.pointer(pointer).cloned().unwrap_or_default();
    for item in list(items) {
        table.add_row(columns.iter().map(|(_, pointer)| cell(&value(item, pointer))));
    }
    for (column, (_, pointer)) in table.column_iter_mut().zip(columns) {
        if list(items).iter().any(|item| value(item, pointer).is_number()) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt() + "\n"
}

pub(crate) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Such as `59min` or `2h 30min`.
pub(crate) fn span(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7_200 => format!("{}min", seconds / 60),
        7_200..172_800 if (seconds / 60).is_multiple_of(60) => format!("{}h", seconds / 3_600),
        7_200..172_800 => format!("{}h {}min", seconds / 3_600, seconds / 60 % 60),
        _ => format!("{} days", seconds / 86_400),
    }
}
