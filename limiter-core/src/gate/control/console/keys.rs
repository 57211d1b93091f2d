//! The keys that an operator names: by value, or by the handle of a top key.

use crate::gate::control::named::respell;
use crate::gate::identity::is_field_in_both_formats;
use crate::gate::rules::steering::{Handle, KeyCopy, KeyTarget, Who};
use crate::gate::rules::{LimitRule, Rules};
use crate::values::error::{ConfigError, require};
use crate::values::key_part::KeyPart;

/// One limit's keys, under the rules in force.
pub(super) struct LimitKeys<'r> {
    rules: &'r Rules,
    pub(super) limit: &'r LimitRule,
    parts: Vec<KeyPart>,
}

impl<'r> LimitKeys<'r> {
    pub(super) fn of(rules: &'r Rules, limit: &'r LimitRule) -> Self {
        Self { rules, limit, parts: limit.key.iter().map(|source| source.part.clone()).collect() }
    }

    pub(super) fn named(rules: &'r Rules, name: &str) -> Result<Self, ConfigError> {
        let known = rules.limits.iter().map(|limit| &**limit.name());
        let unknown = || ConfigError::unknown("limit", "limit", name, known);
        Ok(Self::of(rules, rules.limit_named(name.trim()).ok_or_else(unknown)?))
    }

    pub(super) fn is_global(&self) -> bool {
        self.parts.iter().all(|part| *part == KeyPart::Global)
    }

    /// Whether each key is shared by all clients, as a host or a route is.
    pub(super) fn are_shared(&self) -> bool {
        self.parts
            .iter()
            .all(|part| matches!(part, KeyPart::Global | KeyPart::Host | KeyPart::Route))
    }

    /// The parts of the key, as the file has them.
    pub(super) fn parts(&self) -> String {
        Vec::from_iter(self.parts.iter().map(KeyPart::to_string)).join(" + ")
    }

    pub(super) fn label(&self, key: &KeyCopy) -> String {
        key.label(&self.parts, self.rules.clients.ipv6_prefix())
    }

    pub(super) fn who(&self, key: &KeyCopy) -> Option<Who> {
        key.who(&self.parts, self.rules.clients.ipv6_prefix())
    }

    /// The top key that has `handle` on this replica.
    pub(super) fn seen(&self, handle: Handle) -> Option<KeyCopy> {
        let top = self.limit.steering.as_ref()?.top.heaviest();
        top.into_iter().map(|(key, _)| key).find(|key| key.handle() == handle)
    }

    /// The keys that `typed` can stand for, the likeliest first. There is none for a handle that this replica
    /// has not seen.
    pub(super) fn find(&self, typed: &str) -> Result<Vec<KeyCopy>, ConfigError> {
        if let Ok(handle) = typed.parse() {
            return Ok(Vec::from_iter(self.seen(handle).filter(KeyCopy::is_whole)));
        }
        let is_hex =
            |digits: &str| digits.len() >= 12 && digits.bytes().all(|own| own.is_ascii_hexdigit());
        require(
            !typed.trim().strip_prefix('@').is_some_and(is_hex),
            "key",
            "a handle is @ and 16 hex digits",
        )?;
        let counted = self.parts.iter().filter(|part| **part != KeyPart::Global).count();
        let several = "this limit's key has several parts; give the handle that the top keys show, such as @0123456789abcdef";
        require(counted <= 1 || is_field_in_both_formats(&self.parts), "key", several)?;
        require(
            counted == 0 || !typed.trim().is_empty(),
            "key",
            "is empty; give its value or its handle",
        )?;
        let key =
            |text: &str, as_address| KeyCopy::of(respell(self.rules, self.limit, text, as_address));
        let [value, address] = [false, true].map(|as_address| key(typed.trim(), as_address));
        // `user:ann` is how a block names that user, so it means the same here unless it is a known id.
        if let (Ok(Who::User(id)), [KeyPart::User]) = (typed.parse(), &self.parts[..])
            && self.seen(value.handle()).is_none()
        {
            return Ok(vec![key(&id, false)]);
        }
        let is_address = matches!(self.who(&address), Some(Who::Network(_)));
        require(
            is_address || self.parts != [KeyPart::Ip],
            "key",
            "must be an address, as this limit's key is \"ip\"",
        )?;
        // A request that lacks the value is counted by its address.
        Ok(match value.handle() == address.handle() {
            true => vec![value],
            false if self.seen(value.handle()).is_some() => vec![value, address],
            false => vec![address, value],
        })
    }

    /// The label and the handles that a change stores in place of the key `typed`.
    pub(super) fn target(&self, typed: &str) -> Result<KeyTarget, ConfigError> {
        let (keys, handle) = (self.find(typed)?, typed.parse::<Handle>().ok());
        let handles =
            handle.map_or_else(|| keys.iter().map(KeyCopy::handle).collect(), |own| vec![own]);
        let label = match (keys.first(), handles.first()) {
            (Some(key), _) if self.who(key).is_some() && self.parts.len() == 1 => self.label(key),
            (Some(key), Some(handle)) => format!("{} {handle}", self.label(key)),
            _ => typed.trim().to_owned(),
        };
        Ok(KeyTarget { label, handles })
    }
}
