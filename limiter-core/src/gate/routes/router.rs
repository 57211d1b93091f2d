//! Finds every rule that a request matches.
//!
//! A framework's router returns one winner for one spelling. A limit must hold for all rules, and for
//! every spelling that some router would send to the handler.

use std::borrow::Cow;

use ahash::{AHashMap, AHashSet};
use smallvec::SmallVec;

use super::pattern::{Pattern, Segment};
use super::template::{Sent, Template, decode};
use crate::values::error::{ConfigError, require};

/// The most templates below one node. A request that reaches the node is compared with them all.
const MAX_TEMPLATES: usize = 256;

/// A rule's place among the routes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RouteId(u16);

impl RouteId {
    /// The ids that routes get, in the order in which they are added.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..=u16::MAX).map(Self)
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

#[derive(Default)]
pub(crate) struct Router {
    /// By [`RouteId`].
    routes: Vec<RoutePattern>,
    root: Node,
    /// Whether the only pattern is `*`, so that no request need be looked at.
    is_catch_all: bool,
    has_exemptions: bool,
}

struct RoutePattern {
    pattern: Pattern,
    is_exempt: bool,
}

/// A place in the tree of all patterns' segments. Short names and lists are inline, because with many routes the time
/// of a search goes to cache misses.
#[derive(Debug, Default)]
struct Node {
    literals: AHashMap<SmallVec<[u8; 16]>, Node>,
    /// From the most specific.
    mixed: Box<[(Template, Node)]>,
    param: Option<Box<Node>>,
    ends_here: Leaves,
    takes_rest: Leaves,
}

impl Node {
    /// The node that follows `segment`, which is added if it is new.
    fn child(&mut self, segment: &Segment) -> Result<&mut Self, ConfigError> {
        let template = match segment {
            Segment::Literal { decoded, .. } => {
                return Ok(self.literals.entry(decoded[..].into()).or_default());
            }
            Segment::Param(_) => return Ok(self.param.get_or_insert_default()),
            Segment::Mixed { decoded, .. } => decoded,
        };
        let at = self.mixed.partition_point(|(own, _)| own.rank() < template.rank());
        if self.mixed.get(at).is_none_or(|(own, _)| own != template) {
            let many = "at most 256 segments at one place may mix text and parameters; merge some";
            require(self.mixed.len() < MAX_TEMPLATES, "", many)?;
            let mut mixed = std::mem::take(&mut self.mixed).into_vec();
            mixed.insert(at, (template.clone(), Self::default()));
            self.mixed = mixed.into();
        }
        Ok(&mut self.mixed[at].1)
    }
}

/// Rules with one path, starting with the most specific method.
type Leaves = SmallVec<[Leaf; 1]>;

#[derive(Debug, Clone, Copy)]
struct Leaf {
    route: RouteId,
    method: Option<&'static str>,
}

#[derive(Clone, Copy)]
struct Match {
    route: RouteId,
    /// A bit for each segment of the pattern that matched an empty one, as axum's parameters do.
    empties: u32,
}

/// The rules that apply to a request, most specific first.
#[derive(Default)]
pub(crate) struct Matches(SmallVec<[Match; 6]>);

impl Router {
    pub(crate) fn add(&mut self, pattern: Pattern, exempt: bool) -> Result<RouteId, ConfigError> {
        let node = pattern.segments.iter().try_fold(&mut self.root, Node::child)?;
        let list = if pattern.has_rest() { &mut node.takes_rest } else { &mut node.ends_here };
        let mut others = list.iter().map(|leaf| &self.routes[leaf.route.index()].pattern);
        if let Some(twin) = others.find(|other| other.method == pattern.method) {
            let message = format_args!("matches the same requests as {:?}; merge them", twin.text);
            return Err(ConfigError::new("", message));
        }
        let id = RouteId(self.routes.len() as u16);
        self.is_catch_all = self.routes.is_empty() && pattern.text == "*";
        self.has_exemptions |= exempt;
        list.push(Leaf { route: id, method: pattern.method });
        self.routes.push(RoutePattern { pattern, is_exempt: exempt });
        list.sort_by_key(|leaf| self.routes[leaf.route.index()].pattern.method_breadth());
        Ok(id)
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = RouteId> + use<> {
        RouteId::all().take(self.routes.len())
    }

    #[inline]
    pub(crate) fn pattern(&self, id: RouteId) -> &Pattern {
        &self.routes[id.index()].pattern
    }

    #[inline]
    pub(crate) fn is_exempt(&self, id: RouteId) -> bool {
        self.routes[id.index()].is_exempt
    }

    /// Writes the rules for a request to `found`, which is empty. `target` gives its method and path.
    #[inline(always)]
    pub(crate) fn find<'t>(
        &self,
        target: impl FnOnce() -> (&'t str, &'t str),
        found: &mut Matches,
    ) {
        if self.is_catch_all {
            found.0.push(Match { route: RouteId(0), empties: 0 });
        } else {
            let (method, path) = target();
            self.search(method, path, found);
        }
    }

    /// The rules that apply to every request that `pattern` matches.
    pub(crate) fn find_for(&self, pattern: &Pattern) -> Matches {
        let mut found = Matches::default();
        self.search(pattern.method.unwrap_or_default(), &pattern.sample_path(), &mut found);
        found.0.retain(|other| self.pattern(other.route).covers(pattern));
        found
    }

    fn search(&self, method: &str, path: &str, found: &mut Matches) {
        // Over HTTP/2 a WebSocket is a CONNECT with a path, where HTTP/1.1 has a GET.
        let as_get =
            method.eq_ignore_ascii_case("HEAD") || (method == "CONNECT" && !path.is_empty());
        Search { method, as_get, found }.visit(&self.root, path, 0, 0);
        let mut index = 0;
        while self.has_exemptions
            && let Some(&Match { route, .. }) = found.0.get(index)
        {
            index += 1;
            if self.is_exempt(route) && self.pattern(route).is_spelled_by(path) {
                found.0.retain(|other| !self.drops(route, other.route));
                index =
                    found.0.iter().position(|own| own.route == route).map_or(index, |at| at + 1);
            }
        }
    }

    /// Whether an exemption holds for a request with these `matches`.
    pub(crate) fn exempts(&self, matches: &Matches, path: &str) -> bool {
        matches.routes().any(|id| self.is_exempt(id) && self.pattern(id).is_spelled_by(path))
    }

    /// Whether `id` is an exemption that cuts its requests off from the broader rule `other`.
    pub(crate) fn drops(&self, id: RouteId, other: RouteId) -> bool {
        let (own, theirs) = (self.pattern(id), self.pattern(other));
        let is_broader = !own.covers(theirs) || theirs.method_breadth() > own.method_breadth();
        self.is_exempt(id) && theirs.covers(own) && is_broader
    }

    /// Up to `count` of the `wanted` rules that match some path which `pattern` matches, the broadest
    /// first. Methods are not compared.
    pub(crate) fn overlapping(
        &self,
        pattern: &Pattern,
        count: usize,
        wanted: impl Fn(RouteId) -> bool,
    ) -> Vec<RouteId> {
        let (mut found, mut nodes) = (Vec::new(), vec![(&self.root, 0)]);
        while let Some((node, depth)) = nodes.pop().filter(|_| found.len() < count) {
            let segment = pattern.segments.get(depth);
            let ends_here = node.ends_here.iter().filter(|_| segment.is_none());
            let routes = node.takes_rest.iter().chain(ends_here).map(|leaf| leaf.route);
            found.extend(routes.filter(|id| wanted(*id)));
            let literals: Vec<_> = match segment {
                Some(Segment::Literal { decoded, .. }) => {
                    node.literals.get(&decoded[..]).into_iter().collect()
                }
                Some(Segment::Mixed { decoded, .. }) => {
                    let fits = |text| str::from_utf8(text).is_ok_and(|text| decoded.fits(text));
                    node.literals.iter().filter(|(text, _)| fits(text)).map(|own| own.1).collect()
                }
                None if !pattern.has_rest() => continue,
                _ => node.literals.values().collect(),
            };
            let mixed =
                node.mixed.iter().filter(|(own, _)| segment.is_none_or(|s| s.overlaps(own)));
            let all = literals.into_iter().chain(mixed.map(|(_, next)| next));
            nodes.extend(all.chain(node.param.as_deref()).map(|next| (next, depth + 1)));
        }
        found.sort_unstable();
        found.truncate(count);
        found
    }

    /// An upper bound on the different items, such as limits, that the rules of one request have.
    pub(crate) fn max_per_request<I: Iterator<Item = u32>>(
        &self,
        items_of: &impl Fn(RouteId) -> I,
    ) -> usize {
        fn below<I: Iterator<Item = u32>>(node: &Node, items_of: &impl Fn(RouteId) -> I) -> usize {
            let count = |list: &[Leaf]| {
                list.iter().flat_map(|leaf| items_of(leaf.route)).collect::<AHashSet<_>>().len()
            };
            let literal = node.literals.values().map(|next| below(next, items_of)).max();
            let param = node.param.as_ref().map(|next| below(next, items_of));
            let mixed =
                Vec::from_iter(node.mixed.iter().map(|(own, next)| (own, below(next, items_of))));
            let beside =
                |own| mixed.iter().filter(|(other, _)| other.overlaps(own)).map(|m| m.1).sum();
            let mixed = mixed.iter().map(|(own, _)| beside(own)).max();
            let deeper: usize = [literal, mixed, param].into_iter().flatten().sum();
            count(&node.takes_rest) + count(&node.ends_here).max(deeper)
        }
        below(&self.root, items_of)
    }

    /// The decoded value of the parameter `name`. It comes from the broadest rule that is among
    /// `preferred`, or else that has the name, so that a narrower rule which uses the name for
    /// something else cannot change a key. Repeated slashes can give it several readings.
    pub(crate) fn param<'p>(
        &self,
        matches: &Matches,
        name: &str,
        preferred: &[RouteId],
        path: &'p str,
    ) -> impl Iterator<Item = Cow<'p, str>> {
        self.readings(matches, name, preferred, path).filter(|value| !value.is_empty())
    }

    /// Like [`Self::param`], with the readings in which the parameter is empty.
    #[inline]
    pub(crate) fn readings<'p>(
        &self,
        matches: &Matches,
        name: &str,
        preferred: &[RouteId],
        path: &'p str,
    ) -> impl Iterator<Item = Cow<'p, str>> {
        let named =
            matches.routes().filter_map(|id| Some((id, self.pattern(id).position_of(name)?)));
        let source = named.max_by_key(|(id, _)| preferred.binary_search(id).is_ok());
        matches.0.iter().filter_map(move |found| {
            let (id, position) = source.filter(|(id, _)| *id == found.route)?;
            Some(found.value_at(self.pattern(id), position, name, path).unwrap_or_default())
        })
    }
}

struct Search<'s> {
    method: &'s str,
    /// Whether rules for GET apply too.
    as_get: bool,
    found: &'s mut Matches,
}

impl Search<'_> {
    /// Literal, then mixed, then parameter, then wildcard, so rules are found most specific first.
    fn visit(&mut self, node: &Node, path: &str, depth: u32, empties: u32) {
        let trimmed = &path[path.bytes().take_while(|byte| *byte == b'/').count()..];
        if trimmed.is_empty() {
            self.collect(&node.ends_here, empties);
        } else if !node.literals.is_empty() || node.param.is_some() || !node.mixed.is_empty() {
            let end = trimmed.bytes().position(|byte| byte == b'/').unwrap_or(trimmed.len());
            let (segment, rest) = trimmed.split_at(end);
            if !node.literals.is_empty()
                && let Some(next) = node.literals.get(decode(segment).as_bytes())
            {
                self.visit(next, rest, depth + 1, empties);
            }
            if !node.mixed.is_empty() {
                self.visit_mixed(node, segment, rest, depth, empties);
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

    /// It is not inlined, so that it does not slow the search of routes that have no such segments.
    #[inline(never)]
    fn visit_mixed(&mut self, node: &Node, segment: &str, rest: &str, depth: u32, empties: u32) {
        let sent = Sent::new(segment);
        for (_, next) in node.mixed.iter().filter(|(own, _)| own.matches(&sent, !rest.is_empty())) {
            self.visit(next, rest, depth + 1, empties);
        }
    }

    #[inline(always)]
    fn collect(&mut self, list: &[Leaf], empties: u32) {
        for &Leaf { route, method } in list {
            let allows =
                |own: &str| own.eq_ignore_ascii_case(self.method) || (self.as_get && own == "GET");
            if method.is_none_or(allows) {
                self.found.0.push(Match { route, empties });
            }
        }
    }
}

impl Matches {
    #[inline]
    pub(crate) fn routes(&self) -> impl Iterator<Item = RouteId> {
        self.0.iter().map(|found| found.route)
    }

    #[inline]
    pub(crate) fn only(&self) -> Option<RouteId> {
        if let [only] = self.0[..] { Some(only.route) } else { None }
    }
}

impl Match {
    fn value_at<'p>(
        &self,
        pattern: &Pattern,
        position: usize,
        name: &str,
        path: &'p str,
    ) -> Option<Cow<'p, str>> {
        let empties = u64::from(self.empties);
        if empties >> position & 1 == 1 {
            return None;
        }
        let before = position - (empties & ((1 << position) - 1)).count_ones() as usize;
        let mut values = path.split('/').filter(|s| !s.is_empty()).skip(before);
        let first = values.next()?;
        match pattern.segments.get(position) {
            Some(Segment::Mixed { decoded, names, .. }) => {
                decoded.value(Sent::new(first), names.iter().position(|own| own == name)?)
            }
            Some(_) => Some(decode(first)),
            None => {
                let mut value = decode(first);
                values.for_each(|next| value.to_mut().extend(["/", &decode(next)]));
                Some(value)
            }
        }
    }
}
