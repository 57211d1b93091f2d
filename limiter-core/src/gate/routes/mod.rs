//! Finds every rule that a request matches.
//!
//! Routers return one winner for one spelling; a limit must hold for all rules and for every
//! spelling that some router would send to the handler.

mod pattern;

use std::borrow::Cow;

use ahash::AHashMap;
use smallvec::SmallVec;

pub(super) use self::pattern::Pattern;
use self::pattern::{Segment, decode};
use super::request::RequestView;
use super::terms::Rule;
use crate::values::error::ConfigError;

#[derive(Default)]
pub(super) struct Routes {
    rules: Vec<Rule>,
    root: Node,
}

/// The lists hold indexes of rules, most specific method first.
#[derive(Debug, Default)]
struct Node {
    literals: AHashMap<Vec<u8>, Node>,
    param: Option<Box<Node>>,
    ends_here: Vec<usize>,
    takes_rest: Vec<usize>,
}

#[derive(Clone, Copy)]
struct Match<'a> {
    rule: &'a Rule,
    /// A bit for each segment of the pattern that matched an empty one, as axum's parameters do.
    empties: u32,
}

/// The rules that apply to a request, most specific first.
#[derive(Default)]
pub(crate) struct Matches<'a>(SmallVec<[Match<'a>; 6]>);

impl Routes {
    pub(super) fn add(&mut self, rule: Rule) -> Result<(), ConfigError> {
        let node =
            rule.pattern.segments.iter().fold(&mut self.root, |node, segment| match segment {
                Segment::Literal { decoded, .. } => {
                    node.literals.entry(decoded.clone()).or_default()
                }
                Segment::Param(_) => node.param.get_or_insert_default(),
            });
        let list = if rule.pattern.has_rest() { &mut node.takes_rest } else { &mut node.ends_here };
        let mut others = list.iter().map(|index| &self.rules[*index].pattern);
        if let Some(twin) = others.find(|other| other.method == rule.pattern.method) {
            let message = format_args!("matches the same requests as {:?}; merge them", twin.text);
            return Err(ConfigError::new("", message));
        }
        list.push(self.rules.len());
        self.rules.push(rule);
        list.sort_by_key(|index| match self.rules[*index].pattern.method {
            Some("GET") => 1,
            Some(_) => 0,
            None => 2,
        });
        Ok(())
    }

    pub(super) fn rules(&self) -> &[Rule] {
        &self.rules
    }

    #[inline(always)]
    pub(super) fn find<'a>(&'a self, request: &impl RequestView, found: &mut Matches<'a>) {
        match self.rules.as_slice() {
            [rule] if rule.pattern.text == "*" => found.0.push(Match { rule, empties: 0 }),
            _ => self.search(request.method(), request.path(), found),
        }
    }

    /// The rules that apply to every request that `pattern` matches.
    pub(super) fn find_for<'a>(&'a self, pattern: &Pattern) -> Matches<'a> {
        let mut path = pattern.text.trim_start_matches(|c| c != '/').to_owned();
        if pattern.has_rest() {
            // Deeper than any pattern, so that only wildcards match.
            path.push_str(&"/{}".repeat(pattern::MOST_SEGMENTS + 1));
        }
        let mut found = Matches::default();
        self.search(pattern.method.unwrap_or_default(), &path, &mut found);
        found.0.retain(|other| other.rule.pattern.covers(pattern));
        found
    }

    fn search<'a>(&'a self, method: &str, path: &str, found: &mut Matches<'a>) {
        Search { rules: &self.rules, method, found }.visit(&self.root, path, 0, 0);
        let mut index = 0;
        while let Some(&Match { rule, .. }) = found.0.get(index) {
            index += 1;
            if rule.exempt && rule.pattern.is_spelled_by(path) {
                let mut position = 0;
                found.0.retain(|other| {
                    position += 1;
                    position <= index || !other.rule.pattern.covers(&rule.pattern)
                });
            }
        }
    }

    /// An upper bound on the limits of any one request.
    pub(super) fn most_limits(&self) -> usize {
        fn below(node: &Node, rules: &[Rule]) -> usize {
            let count = |list: &[usize]| {
                let limits = list.iter().flat_map(|index| &rules[*index].terms.costs);
                limits.map(|cost| cost.limit).collect::<ahash::AHashSet<_>>().len()
            };
            let literal = node.literals.values().map(|next| below(next, rules)).max();
            let param = node.param.as_ref().map(|next| below(next, rules));
            let deeper = literal.unwrap_or(0) + param.unwrap_or(0);
            count(&node.takes_rest) + count(&node.ends_here).max(deeper)
        }
        below(&self.root, &self.rules)
    }
}

struct Search<'a, 's> {
    rules: &'a [Rule],
    method: &'s str,
    found: &'s mut Matches<'a>,
}

impl Search<'_, '_> {
    /// Literal before parameter before wildcard, so rules are found most specific first.
    fn visit(&mut self, node: &Node, path: &str, depth: u32, empties: u32) {
        let trimmed = path.trim_start_matches('/');
        if trimmed.is_empty() {
            self.collect(&node.ends_here, empties);
        } else if !node.literals.is_empty() || node.param.is_some() {
            let end = trimmed.bytes().position(|byte| byte == b'/').unwrap_or(trimmed.len());
            let (segment, rest) = trimmed.split_at(end);
            if let Some(next) = node.literals.get(decode(segment).as_bytes()) {
                self.visit(next, rest, depth + 1, empties);
            }
            if let Some(next) = &node.param {
                self.visit(next, rest, depth + 1, empties);
            }
        }
        if let (Some(next), true) = (&node.param, path.starts_with("//")) {
            self.visit(next, &path[1..], depth + 1, empties | 1 << depth);
        }
        self.collect(&node.takes_rest, empties);
    }

    #[inline]
    fn collect(&mut self, list: &[usize], empties: u32) {
        for rule in list.iter().map(|index| &self.rules[*index]) {
            if rule.pattern.allows(self.method) {
                self.found.0.push(Match { rule, empties });
            }
        }
    }
}

impl<'a> Matches<'a> {
    #[inline]
    pub(super) fn rules(&self) -> impl Iterator<Item = &'a Rule> {
        self.0.iter().map(|found| found.rule)
    }

    #[inline]
    pub(super) fn only(&self) -> Option<&'a Rule> {
        if let [only] = self.0[..] { Some(only.rule) } else { None }
    }

    pub(super) fn pattern(&self) -> Option<&'a str> {
        self.rules().next().map(|rule| rule.pattern.text.as_str())
    }

    /// The decoded value of the parameter `name` for the limit with the index `limit`. It comes from
    /// the broadest rule that lists the limit, or else that has the name, so that a narrower rule
    /// which uses the name for something else cannot change the key.
    /// Repeated slashes can give it several readings.
    pub(super) fn param<'p>(
        &self,
        name: &str,
        limit: usize,
        path: &'p str,
    ) -> impl Iterator<Item = Cow<'p, str>> {
        let named = self.rules().filter_map(|rule| Some((rule, rule.pattern.position_of(name)?)));
        let source = named.max_by_key(|(rule, _)| rule.lists(limit));
        self.0.iter().filter_map(move |found| {
            let (_, position) = source.filter(|(rule, _)| std::ptr::eq(*rule, found.rule))?;
            found.value_at(position, path)
        })
    }
}

impl Match<'_> {
    fn value_at<'p>(&self, position: usize, path: &'p str) -> Option<Cow<'p, str>> {
        let empties = u64::from(self.empties);
        if empties >> position & 1 == 1 {
            return None;
        }
        let before = position - (empties & ((1 << position) - 1)).count_ones() as usize;
        let mut values = path.split('/').filter(|s| !s.is_empty()).skip(before).map(decode);
        let mut value = values.next()?;
        if position == self.rule.pattern.segments.len() {
            values.for_each(|next| value.to_mut().extend(["/", &next]));
        }
        Some(value)
    }
}
