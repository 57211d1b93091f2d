//! The key of a limit or of a backend's callers, checked and made ready for requests.

use super::context::Context;
use crate::config::Route;
use crate::gate::identity::KeySource;
use crate::gate::routes::RouteId;
use crate::values::error::{ConfigError, is_token, require};
use crate::values::key_part::KeyPart;

const MAX_KEY_PARTS: usize = 16;

/// Checks the `parts` that are given as `field`. `routes` are in the order of their ids, and `uses_key`
/// picks those that name the limit or the backend.
pub(super) fn key_sources(
    field: &str,
    parts: &[KeyPart],
    routes: &[(String, Route)],
    uses_key: impl Fn(&Route) -> bool,
    context: &Context,
) -> Result<Vec<KeySource>, ConfigError> {
    let count = r#"must have 1 to 16 parts; "global" is one key for everyone"#;
    require((1..=MAX_KEY_PARTS).contains(&parts.len()), field, count)?;
    let source = |part: &KeyPart| {
        let mut source = KeySource::new(part.clone());
        match part {
            KeyPart::Header(name) => {
                require(
                    is_token(name),
                    field,
                    format_args!("{name:?} is not the name of a header"),
                )?;
            }
            KeyPart::Json(_) | KeyPart::Form(_) if field == "share_by" => {
                let why =
                    "callers are told apart before the body is read; use a header or \"user\"";
                let message = format_args!("`{part}` is in the body, but {why}");
                return Err(ConfigError::new(field, message));
            }
            KeyPart::Json(path) => {
                let fix = "write one like json:email or json:user.email";
                // JSONPath and JSON Pointer would name a field that no body has, and so count by address.
                let is_path = !path.starts_with('/')
                    && path
                        .split('.')
                        .all(|name| !["", "$"].contains(&name) && !name.contains('['));
                require(
                    is_path,
                    field,
                    format_args!("{path:?} is not the path of a field; {fix}"),
                )?;
            }
            KeyPart::Param(_) => {
                let users = RouteId::all().zip(routes).filter(|(_, (_, route))| uses_key(route));
                source.listed_by = users.map(|(id, _)| id).collect();
            }
            KeyPart::Custom(name) => {
                let known = &context.hooks.keys;
                let unknown =
                    || ConfigError::unknown(field, "key_fn", name, known.keys().map(|n| &**n));
                source.closure = Some(known.get(&name.to_lowercase()).ok_or_else(unknown)?.clone());
            }
            _ => {}
        }
        Ok(source)
    };
    parts.iter().map(source).collect()
}
