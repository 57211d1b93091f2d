//! The fields of a request's body that limits count by.
//!
//! A handler may ignore `Content-Type`, so the bytes decide the format. A body that a handler could
//! read differently than the gate does is refused.

use std::cell::Cell;

use super::request::RequestView;
use super::{json, spelling};
use crate::values::key_part::{BodyFormat, KeyPart};
use crate::values::refusal::Reason;

const FORM: &str = "application/x-www-form-urlencoded";

/// What a body has for some parts of keys.
pub(crate) struct BodyFields<'k> {
    /// `None` if the request has neither a body nor a form in its query.
    pub(super) format: Option<BodyFormat>,
    /// In their one spelling. A field that the body lacks is left out.
    values: Vec<(&'k KeyPart, String)>,
}

impl<'k> BodyFields<'k> {
    /// Finds `parts` in the `body` of `request`. Only the formats that they name are accepted.
    pub(crate) fn parse(
        request: &impl RequestView,
        body: &[u8],
        parts: impl Iterator<Item = &'k KeyPart>,
    ) -> Result<Self, Reason> {
        let fields: Vec<_> =
            parts.filter_map(|part| Some((part, part.body_field()?, Cell::new(None)))).collect();
        let of = |format| {
            let fields = fields.iter().filter(move |(_, (own, _), _)| *own == format);
            fields.map(|(_, (_, name), value)| (*name, value))
        };
        let takes = |format| of(format).next().is_some();
        let (mut format, mut is_utf8) = (None, true);
        if !body.is_empty() {
            let declared = ContentType::of(request)?;
            (format, is_utf8) = (Some(declared.format_of(body, takes)?), declared.is_utf8);
        }
        if format == Some(BodyFormat::Json) {
            json::find(body, of(BodyFormat::Json))?;
        }
        if takes(BodyFormat::Form) {
            // For these methods axum's `Form` reads the query, and actix's reads the body.
            let query = request.query().filter(|_| matches!(request.method(), "GET" | "HEAD"));
            let query = form_urlencoded::parse(query.unwrap_or_default().as_bytes());
            for (name, text) in query.chain(form_urlencoded::parse(body)) {
                for (_, value) in of(BodyFormat::Form).filter(|(own, _)| *own == name) {
                    // JSON with `&name=` in a string is a form too, with another value. Its content
                    // type does not settle which one counts, as a handler may try the form first.
                    // Charging both would put all clients that send the same text in one bucket.
                    let is_json = format.replace(BodyFormat::Form) == Some(BodyFormat::Json);
                    if value.replace(Some(text.to_string())).is_some() || is_json {
                        return Err(Reason::AmbiguousKey);
                    }
                }
            }
        }
        let mut values = Vec::new();
        for (part, (_, name), value) in fields {
            let value = value.into_inner();
            if !(is_utf8 || name.is_ascii() && value.iter().all(|value| value.is_ascii())) {
                return Err(Reason::UnsupportedBody);
            }
            values.extend(value.map(|value| (part, spelling::field(&value))));
        }
        Ok(Self { format, values })
    }

    pub(super) fn value(&self, part: &KeyPart) -> Option<&str> {
        self.values.iter().find(|(own, _)| *own == part).map(|(_, value)| &**value)
    }
}

/// Whether `key` is a JSON field and a form field, which make one value as a body has one format.
pub(crate) fn is_field_in_both_formats(key: &[KeyPart]) -> bool {
    matches!(key, [KeyPart::Json(_), KeyPart::Form(_)] | [KeyPart::Form(_), KeyPart::Json(_)])
}

/// What a request says about its body.
struct ContentType {
    /// In lower case, and empty if the request has none.
    text: String,
    /// False for a charset that agrees with UTF-8 only on ASCII. Actix decodes by the charset.
    is_utf8: bool,
}

impl ContentType {
    fn of(request: &impl RequestView) -> Result<Self, Reason> {
        let mut lines = Vec::new();
        request.header_lines("content-type", &mut |line| lines.push(line));
        lines.dedup();
        let text = String::from_utf8_lossy(lines.first().unwrap_or(&&[][..])).to_ascii_lowercase();
        if lines.len() > 1 || text.trim_start().starts_with("multipart/") {
            return Err(Reason::UnsupportedBody);
        }
        let mut is_utf8 = true;
        // Every mention counts, so that no way of quoting can hide the one that a handler obeys.
        for rest in text.split("charset").skip(1) {
            match rest.split(';').next().unwrap_or(rest).trim_matches([' ', '\t', '=', '"']) {
                "utf-8" | "utf8" => {}
                "us-ascii" | "iso-8859-1" | "windows-1252" => is_utf8 = false,
                _ => return Err(Reason::UnsupportedBody),
            }
        }
        Ok(Self { text, is_utf8 })
    }

    /// The format in which to parse `body`, among those that the request's limits take.
    fn format_of(
        &self,
        body: &[u8],
        takes: impl Fn(BodyFormat) -> bool,
    ) -> Result<BodyFormat, Reason> {
        let media_type = self.text.split(';').next().unwrap_or_default().trim();
        let is_unspecific = matches!(media_type, "" | "text/plain" | "application/octet-stream");
        let is_json = matches!(body.trim_ascii_start().first(), Some(b'{' | b'['))
            || media_type.ends_with("json")
            || (is_unspecific && !takes(BodyFormat::Form));
        // Some parsers skip a byte order mark, and others take it for a part of the first name.
        if body.starts_with("\u{feff}".as_bytes()) {
            Err(Reason::MalformedBody)
        } else if is_json && takes(BodyFormat::Json) {
            Ok(BodyFormat::Json)
        } else if !is_json && (is_unspecific || media_type == FORM) && takes(BodyFormat::Form) {
            Ok(BodyFormat::Form)
        } else {
            Err(Reason::UnsupportedBody)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::any::Any;

    use super::*;
    use crate::gate::identity::request::{Identity, Peer};

    struct JsonPost;

    #[rustfmt::skip]
    impl RequestView for JsonPost {
        fn method(&self) -> &str { "POST" }
        fn authority(&self) -> Option<&str> { None }
        fn path(&self) -> &str { "/" }
        fn query(&self) -> Option<&str> { None }
        fn peer(&self) -> Option<Peer> { None }
        fn identity(&self) -> Option<Identity> { None }
        fn extensions(&self, _: &mut dyn FnMut(&dyn Any)) {}
        fn headers<'a>(&'a self, visit: &mut dyn FnMut(&'a str, &'a [u8])) {
            visit("content-type", b"application/json");
        }
    }

    #[test]
    fn declared_json_is_refused_only_if_a_limit_could_read_it_as_a_form() {
        let both = [KeyPart::Json("email".into()), KeyPart::Form("email".into())];
        let email = |body: &str, parts: &[KeyPart]| {
            let fields = BodyFields::parse(&JsonPost, body.as_bytes(), parts.iter());
            fields.map(|fields| fields.value(&both[0]).map(str::to_owned))
        };
        let body = r#"{"email":"ann","next":"/?a&email=bob&"}"#;
        assert_eq!(email(body, &both), Err(Reason::AmbiguousKey));
        assert_eq!(email(body, &both[..1]), Ok(Some("ann".into())));
        assert_eq!(email(&body.replace('&', r"\u0026"), &both), Ok(Some("ann".into())));
    }
}
